"""The report as numbers and figures. The page has its tests in tests/browser."""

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
from megarl.analysis.report.intervals import difference
from megarl.cli.report import report
from megarl.errors import InputError
from megarl.metrics.loggers import read_metrics
from tests.support.stored_runs import samples, store_run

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


def numbers(paths, out, **options):
    write_report(paths, out / "report.csv", **options)
    with (out / "report.csv").open(newline="") as file:
        return {(row["chart"], row["arm"], row["x"]): row for row in csv.DictReader(file)}


def test_a_failed_grading_counts_as_wrong_in_the_validation_charts(tmp_path):
    held_out = samples([(None, [(1, 2)] * 2 + [(float("nan"), 2)] * 8)])
    rows = numbers([store_run(tmp_path / "run", samples(TRAINING), validation=held_out)], tmp_path)
    assert float(rows["accuracy by cap", "run", "2"]["value"]) == pytest.approx(0.2)


def test_a_seed_that_never_started_is_no_arm_and_no_seed(sweep, tmp_path, caplog):
    rows = numbers([sweep], tmp_path)
    assert {(arm, row["seeds"]) for (_, arm, _), row in rows.items()} == {(arm, "3") for arm in ARMS}
    assert "seed-3 has ended no step" in caplog.text


def test_accuracy_at_every_cap_and_what_was_hidden(sweep, tmp_path):
    rows = numbers([sweep], tmp_path)
    for cap in range(1, 13):
        seeds = [
            statistics.fmean(
                right and length <= cap for _, own in validation("_plain", seed) for right, length in own
            )
            for seed in range(3)
        ]
        row = rows["accuracy by cap", "_plain", str(cap)]
        assert (float(row["value"]), float(row["std"])) == pytest.approx(
            (np.mean(seeds), statistics.stdev(seeds))
        )
    assert float(rows["share masked, by difficulty", "$filtered$", "2"]["value"]) == 0.75
    assert float(rows["groups without signal, by difficulty", "_plain", "2"]["value"]) == 0.5
    assert float(
        rows["tokens generated for nothing, by difficulty", "_plain", "2"]["value"]
    ) == pytest.approx(16 / 29)


def test_differences_pair_the_prompts(sweep, tmp_path, capsys):
    def scores(arm):
        return np.array(
            [[np.mean([right for right, _ in own]) for _, own in validation(arm, s)] for s in range(3)]
        )

    rows = numbers([sweep], tmp_path, baseline="_plain")
    for name, prompts in (("all", slice(6)), ("difficulty 2", slice(3, 6))):
        expected, row = (
            difference(scores("$filtered$")[:, prompts], scores("_plain")[:, prompts]),
            rows["difference in accuracy", "$filtered$", name],
        )
        assert [float(row[key]) for key in ("value", "low", "high")] == pytest.approx(
            list(vars(expected).values())
        )
    report([sweep], tmp_path / "report.csv", baseline="_plain")
    assert f"{expected.value:+.3f} [{expected.low:+.3f}, {expected.high:+.3f}]" in capsys.readouterr().out


def test_runs_without_validation_samples_differ_over_their_seeds(tmp_path):
    finals = {}
    for arm in ARMS:
        for seed in range(3):
            run, held_out = tmp_path / arm / f"seed-{seed}", samples(validation(arm, seed))
            settings = ["checkpoint.keep_rollouts=0", f"run.seed={seed}"]
            store_run(run, samples(TRAINING), *settings, validation=held_out)
            finals.setdefault(arm, []).append(read_metrics(run)[-1]["val/reward/mean"])
    row = numbers([tmp_path], tmp_path)["difference in val/reward/mean", "_plain", "all"]
    welch = stats.ttest_ind(*finals.values(), equal_var=False).confidence_interval()
    assert (float(row["low"]), float(row["high"])) == pytest.approx(tuple(welch))


def test_one_seed_is_never_pooled_as_two(tmp_path):
    def arms(*names):
        rows = numbers([tmp_path / name for name in names], tmp_path)
        return {(arm, row["seeds"]) for (_, arm, _), row in rows.items()}

    for name, seed in (("a", 0), ("b", 0), ("c", 1), ("arm/seed-0", 0)):
        store_run(tmp_path / name, samples(TRAINING), f"run.seed={seed}")
    shutil.copytree(tmp_path / "arm/seed-0", tmp_path / "arm/seed-1")
    assert arms("a", "c") == {("a, c", "2")}
    assert arms("a", "b", "c") == {("a", "1"), ("b", "1"), ("c", "1")}
    assert arms("arm") == {("seed-0", "1"), ("seed-1", "1")}


@pytest.mark.parametrize("name", ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\t=1", " =1"])
def test_no_cell_is_a_formula(tmp_path, name):
    groups = [(name, [(-1, 2), (-2, 3)]), ("-3", [(-1, 2), (-2, 3)])]
    rows = numbers([store_run(tmp_path / name, samples(groups))], tmp_path)
    assert {arm for _, arm, _ in rows} == {f"'{name}"}
    assert {x for chart, _, x in rows if chart == "share masked, by difficulty"} == {f"'{name}", "-3"}
    assert rows["reward/mean", f"'{name}", "1"]["value"] == "-1.5"


def test_figures(sweep, tmp_path):
    write_report([sweep], tmp_path / "a.svg", only=["*accuracy*", "mask/num_samples"])
    texts = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {"accuracy by cap", "difference in accuracy", "mask/num_samples", "difficulty 2", *ARMS} <= texts
    assert "reward/mean" not in texts
    for kind, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        write_report([sweep], tmp_path / f"a.{kind}", only=["reward/mean"])
        content = (tmp_path / f"a.{kind}").read_bytes()
        assert content.startswith(start) and b"/Type3" not in content


def test_slips_are_refused(sweep, tmp_path):
    with pytest.raises(InputError, match="did you mean accuracy by cap"):
        write_report([sweep], tmp_path / "a.pdf", only=["acuracy by cap"])
    with pytest.raises(InputError, match="--baseline: plain is none of"):
        write_report([sweep], tmp_path / "a.pdf", baseline="plain")
    with pytest.raises(InputError, match="no step has ended yet"):
        write_report([sweep / "_plain" / "seed-3"], tmp_path / "a.pdf")


@pytest.mark.parametrize("name", ["ppo", "moe", "live"])
def test_a_released_run_replays_and_reports(tmp_path, name):
    steps, rows = read_metrics(RELEASE / name), numbers([RELEASE / name], tmp_path)
    assert float(rows["reward/mean", name, "4"]["value"]) == steps[-1]["reward/mean"]
    valid = sum(step["mask/num_valid_samples"] for step in steps)
    assert replay_rollouts(RELEASE / name).metrics["mask/num_valid_samples"] == valid
