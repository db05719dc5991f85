"""The report as a CSV file and as a figure. The HTML page is tested in test_report_page.py."""

import csv
import random
import shutil
import statistics
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from megarl.analysis.replay import replay_rollouts
from megarl.analysis.report import write_report
from megarl.analysis.report.intervals import difference_of_means
from megarl.cli.report import report
from megarl.errors import InputError
from megarl.metrics.loggers import read_metrics
from tests.support.stored_runs import samples, store_run, store_supervised_run

RELEASE = Path(__file__).parents[1] / "releases" / "0.1.0"
TRAINING = [(1, [(1, 2), (0, 3)]), (2, [(1, 5), (0, 8)]), (2, [(0, 8), (0, 8)])]
ARMS = {"_plain": "false", "$filtered$": "true"}


def validation(arm, seed):
    rng = random.Random(f"{arm} {seed}")
    return [
        (1 + prompt // 3, [(rng.randint(0, 1), rng.randint(1, 12)) for _ in range(4)]) for prompt in range(6)
    ]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "sweep"
    for arm, filtering in ARMS.items():
        for seed in range(3):
            settings = [f"mask.overlong_filtering={filtering}", f"run.seed={seed}", f"actor.dp={1 + seed}"]
            store_run(
                folder / arm / f"seed-{seed}",
                samples(TRAINING),
                *settings,
                validation=samples(validation(arm, seed)),
            )
    (folder / "_plain" / "seed-3" / "logs").mkdir(parents=True)  # it died at start-up
    return folder


def csv_points(paths, out, **options):
    write_report(paths, out / "report.csv", **options)
    with (out / "report.csv").open(newline="") as file:
        return {(row["chart"], row["arm"], row["x"]): row for row in csv.DictReader(file)}


def test_a_failed_grading_counts_as_wrong_in_the_validation_charts(tmp_path):
    held_out = samples([(None, [(1, 2)] * 2 + [(float("nan"), 2)] * 8)])
    rows = csv_points([store_run(tmp_path / "run", samples(TRAINING), validation=held_out)], tmp_path)
    assert float(rows["accuracy by cap", "run", "2"]["value"]) == pytest.approx(0.2)


def test_a_failed_grading_gets_the_same_reward_as_in_the_logged_metric(tmp_path):
    held_out = samples([(1, [(-0.5, 2), (-2.5, 2)]), (2, [(-1.5, 2), (float("nan"), 2)])])
    run = store_run(tmp_path / "run", samples(TRAINING), validation=held_out)
    charted = csv_points([run], tmp_path)["reward by subset of prompts", "run", "all"]["value"]
    assert float(charted) == read_metrics(run)[-1]["val/reward/mean"] == -1.75


def test_a_supervised_run_is_reported_without_rewards_or_advantages(tmp_path):
    rows = csv_points([store_supervised_run(tmp_path / "run")], tmp_path)
    assert float(rows["mask/num_valid_samples", "run", "1"]["value"]) == 2
    assert float(rows["tokens without gradient, by difficulty", "run", "unknown"]["value"]) == 0.5
    assert not [chart for chart, _, _ in rows if "reward" in chart or "advantage" in chart]


def test_accuracy_by_cap_ends_at_the_logged_score_when_prompts_have_unlike_numbers_of_samples(tmp_path):
    held_out = samples([(None, [(1, 2)] + [(0, 2)] * 7), (None, [(1, 3)])])
    run = store_run(tmp_path / "run", samples(TRAINING), validation=held_out)
    value = float(csv_points([run], tmp_path)["accuracy by cap", "run", "3"]["value"])
    assert value == read_metrics(run)[-1]["val/reward/mean"] == (1 / 8 + 1) / 2


def test_a_seed_that_never_started_is_left_out(sweep, tmp_path, caplog):
    rows = csv_points([sweep], tmp_path)
    assert {(arm, row["seeds"]) for (_, arm, _), row in rows.items()} == {(arm, "3") for arm in ARMS}
    assert "seed-3 has not finished a step" in caplog.text


def test_accuracy_by_length_cap_and_mask_statistics_by_difficulty(sweep, tmp_path):
    rows = csv_points([sweep], tmp_path)
    for cap in range(1, 13):
        seeds = [
            statistics.fmean(
                right and length <= cap for _, group in validation("_plain", seed) for right, length in group
            )
            for seed in range(3)
        ]
        row = rows["accuracy by cap", "_plain", str(cap)]
        assert (float(row["value"]), float(row["std"])) == pytest.approx(
            (np.mean(seeds), statistics.stdev(seeds))
        )
    assert float(rows["share masked, by difficulty", "$filtered$", "2"]["value"]) == 0.75
    assert float(rows["groups without signal, by difficulty", "_plain", "2"]["value"]) == 0.5
    assert float(rows["tokens without gradient, by difficulty", "_plain", "2"]["value"]) == pytest.approx(
        16 / 29
    )


def test_differences_pair_the_prompts(sweep, tmp_path, capsys):
    def scores(arm):
        return np.array(
            [[np.mean([right for right, _ in group]) for _, group in validation(arm, s)] for s in range(3)]
        )

    rows = csv_points([sweep], tmp_path, baseline="_plain")
    for name, prompts in (("all", slice(6)), ("difficulty 2", slice(3, 6))):
        expected, row = (
            difference_of_means(scores("$filtered$")[:, prompts], scores("_plain")[:, prompts]),
            rows["difference in accuracy", "$filtered$", name],
        )
        assert [float(row[key]) for key in ("value", "low", "high")] == pytest.approx(
            list(vars(expected).values())
        )
    report([sweep], tmp_path / "report.csv", baseline="_plain")
    printed = capsys.readouterr().out
    assert printed.startswith("accuracy minus the baseline's (_plain)")
    assert f"{expected.value:+.3f} [{expected.low:+.3f}, {expected.high:+.3f}]" in printed


def test_arms_without_validation_samples_are_compared_by_a_logged_metric(tmp_path):
    finals = {}
    for arm in ARMS:
        for seed in range(3):
            run, held_out = tmp_path / arm / f"seed-{seed}", samples(validation(arm, seed))
            settings = ["checkpoint.keep_rollouts=0", f"run.seed={seed}"]
            store_run(run, samples(TRAINING), *settings, validation=held_out)
            finals.setdefault(arm, []).append(read_metrics(run)[-1]["val/reward/mean"])
    row = csv_points([tmp_path], tmp_path)["difference in val/reward/mean", "_plain", "all"]
    welch = stats.ttest_ind(*finals.values(), equal_var=False).confidence_interval()
    assert (float(row["low"]), float(row["high"])) == pytest.approx(tuple(welch))


def test_runs_that_repeat_a_seed_are_not_averaged(tmp_path):
    def arms(*names):
        rows = csv_points([tmp_path / name for name in names], tmp_path)
        return {(arm, row["seeds"]) for (_, arm, _), row in rows.items()}

    for name, seed in (("a", 0), ("b", 0), ("c", 1), ("arm/seed-0", 0)):
        store_run(tmp_path / name, samples(TRAINING), f"run.seed={seed}")
    shutil.copytree(tmp_path / "arm/seed-0", tmp_path / "arm/seed-1")
    assert arms("a", "c") == {("a, c", "2")}
    assert arms("a", "b", "c") == {("a", "1"), ("b", "1"), ("c", "1")}
    assert arms("arm") == {("seed-0", "1"), ("seed-1", "1")}


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", " =1"])
def test_no_csv_cell_is_a_spreadsheet_formula(tmp_path, name):
    groups = [(name, [(-1, 2), (-2, 3)]), ("-3", [(-1, 2), (-2, 3)])]
    rows = csv_points([store_run(tmp_path / name, samples(groups))], tmp_path)
    assert {arm for _, arm, _ in rows} == {f"'{name}"}
    assert {x for chart, _, x in rows if chart == "share masked, by difficulty"} == {f"'{name}", "-3"}
    assert rows["reward/mean", f"'{name}", "1"]["value"] == "-1.5"


def test_a_figure_has_the_chosen_charts_in_each_format(sweep, tmp_path):
    write_report([sweep], tmp_path / "a.svg", only=["*accuracy*", "mask/num_samples"])
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {"accuracy by cap", "difference in accuracy", "mask/num_samples", "difficulty 2", *ARMS} <= texts
    assert "reward/mean" not in texts
    for kind, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        write_report([sweep], tmp_path / f"a.{kind}", only=["reward/mean"])
        content = (tmp_path / f"a.{kind}").read_bytes()
        assert content.startswith(start) and b"/Type3" not in content


def test_an_unknown_chart_or_baseline_and_an_empty_run_are_refused(sweep, tmp_path):
    with pytest.raises(InputError, match="did you mean accuracy by cap"):
        write_report([sweep], tmp_path / "a.pdf", only=["acuracy by cap"])
    with pytest.raises(InputError, match="--baseline: plain does not name one arm"):
        write_report([sweep], tmp_path / "a.pdf", baseline="plain")
    with pytest.raises(InputError, match="no step has finished yet"):
        write_report([sweep / "_plain" / "seed-3"], tmp_path / "a.pdf")


@pytest.mark.parametrize("name", ["ppo", "moe", "live"])
def test_a_released_run_replays_and_reports(tmp_path, name):
    steps, rows = read_metrics(RELEASE / name), csv_points([RELEASE / name], tmp_path)
    assert float(rows["reward/mean", name, "4"]["value"]) == steps[-1]["reward/mean"]
    valid = sum(step["mask/num_valid_samples"] for step in steps)
    assert replay_rollouts(RELEASE / name).metrics["mask/num_valid_samples"] == valid
