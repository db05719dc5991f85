import json
import statistics

import pytest
import typer
from typer.testing import CliRunner

from megarl.algorithms import add_advantages, apply_mask
from megarl.analysis.mask_statistics import level_names
from megarl.batch import Batch
from megarl.batch.rollout_files import write_rollouts
from megarl.cli.replay import replay
from megarl.config import Config
from megarl.config.loading import dump_config
from megarl.controller.sources.recorded import RecordedSource
from megarl.data.prompt import Prompt
from megarl.errors import InputError
from tests.rollout.test_groups import Harness, sampled_turn
from tests.support.stored_runs import samples, store_run, store_supervised_run

ROW = {"group": "q", "prompt_ids": [1], "response_ids": [2, 3]}


def invoke(*arguments):
    app = typer.Typer()
    app.command()(replay)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def column(output, name):
    return [row[name] for row in json.loads(output)["rows"]]


@pytest.fixture
def file(tmp_path):
    rows = [
        {"step": 2, "reward": 1, "components": {"format": 1}},
        {"step": 1, "reward": 5, "sample_mask": 0, "advantage": 9},
        {"step": 2, "reward": 1, "mask_sample": True},
        {"step": 2, "reward": 0, "truncated": True},
        {"step": 1, "reward": None},
        {"step": 2, "reward": 0},
    ]
    (tmp_path / "r.jsonl").write_text("\n".join(json.dumps(ROW | row) for row in rows))
    return tmp_path / "r.jsonl"


def test_rows_in_file_order_and_metrics_over_all_steps(file):
    output = invoke(file, "--json")
    assert column(output, "advantage") == pytest.approx([1.155, 0, 0, -0.577, 0, -0.577], abs=1e-3)
    assert column(output, "sample_mask") == [1, 1, 0, 1, 0, 1]
    assert column(output, "reasons") == [[], [], ["env"], [], ["reward_error"], []]
    expected = {
        "reward/mean": 1.4,
        "reward/format": 1,
        "mask/num_valid_samples": 4,
        "advantage/num_groups": 2,
    }
    assert json.loads(output)["metrics"].items() >= expected.items()


def test_the_first_line_counts_the_samples_that_train_with_the_overrides(file):
    assert invoke(file, "mask.overlong_filtering=true").startswith("3 of 6 samples train, in 2 steps\n")


def test_gae_needs_values(file):
    with pytest.raises(InputError, match=r"r\.jsonl, step 1: .*needs values"):
        invoke(file, "algorithm.estimator=gae")


def test_a_plugin_that_prints_does_not_spoil_the_json(file, tmp_path):
    (tmp_path / "rule.py").write_text("def rule(b):\n    print('hello')\n    return b.reward > 2\n")
    output = invoke(file, f"mask.rules={tmp_path}/rule.py:rule", "--json")
    assert column(output, "reasons")[1] == ["custom", "rule"]
    assert json.loads(output)["comparison"]["replayed"]["lost"]["rule"] == {"rows": 1, "tokens": 2}


def test_a_run_replays_exactly_under_its_own_config(tmp_path):
    config = Config(algorithm={"estimator": "gae", "gae_lambda": 0.9}, mask={"overlong_filtering": True})
    (tmp_path / "config.yaml").write_text(dump_config(config))
    batch = Batch(
        group=[0, 0, 0],
        prompt_ids=[[1]] * 3,
        response_ids=[[2, 3], [4], [5]],
        reward=[1, 0.3, 0],
        truncated=[0, 0, 1],
        values=[[0.1, 0.7], [0.2], [0.4]],
    )
    batch = add_advantages(apply_mask(batch, config), config)
    path = tmp_path / "rollouts" / "step_000001.parquet"
    write_rollouts(path, batch, 1)
    for target in (tmp_path, path.parent, path):
        assert column(invoke(target, "--json"), "advantage") == batch.token_advantages.tolist()
    assert column(invoke(tmp_path, "mask.overlong_filtering=false", "--json"), "sample_mask") == [1, 1, 1]
    assert column(invoke(path.rename(tmp_path / "bare.parquet"), "--json"), "sample_mask") == [1, 1, 1]


@pytest.fixture
def lengths_file(tmp_path):
    rows = [
        {"response_ids": [2] * 1, "reward": 1},
        {"response_ids": [2] * 3, "reward": 0.4},
        {"response_ids": [2] * 8, "reward": 0, "truncated": True},
        {"response_ids": [2] * 8, "reward": 0, "truncated": True, "mask_sample": True},
        {"response_ids": [2] * 8, "reward": 0, "truncated": True},
        {"response_ids": [2] * 2, "reward": 1, "group": "other"},
        {"response_ids": [2] * 8, "reward": 0, "group": "other", "truncated": True},
    ]
    (tmp_path / "r.jsonl").write_text("\n".join(json.dumps(ROW | row) for row in rows))
    return tmp_path / "r.jsonl"


def test_overlong_filtering_is_compared_with_the_stored_settings(lengths_file):
    result = json.loads(invoke(lengths_file, "mask.overlong_filtering=true", "--json"))
    before, after = result["comparison"]["baseline"], result["comparison"]["replayed"]
    assert before["lost"] == {"env": {"rows": 1, "tokens": 8}} and not before["overlaps"]
    assert after["lost"]["truncated"] == {"rows": 4, "tokens": 32}
    assert after["overlaps"] == {"env+truncated": {"rows": 1, "tokens": 8}}
    # 0.4 was above its group's mean of 0.35, and is below 0.7. The other group's baseline has one sample.
    assert result["comparison"]["rows"] == {
        "cut": 0,
        "sign_changed": 1,
        "became_zero": 4,
        "became_nonzero": 0,
    }
    no_signal = "advantage/num_groups_without_signal"
    assert (before["metrics"][no_signal], result["metrics"][no_signal]) == (0, 1)
    means = [part["mean"] for part in after["advantage_by_length"]]
    assert means == pytest.approx([0.707, 0, -0.707, *[None] * 5], abs=1e-3)
    advantages = column(invoke(lengths_file, "--json"), "advantage")
    expected = statistics.correlation([1, 3, 8, 8, 2, 8], advantages[:3] + advantages[4:])
    assert before["length_correlation"] == pytest.approx(expected)


def test_a_shorter_cap_truncates_rows_and_gives_them_the_stated_reward(lengths_file):
    settings = ["rollout.max_new_tokens=2", "algorithm.estimator=dr_grpo", "--cut-reward=-1"]
    output = invoke(lengths_file, *settings, "--json")
    assert column(output, "advantage") == pytest.approx([1.5, -0.5, -0.5, 0, -0.5, 1, -1])
    assert json.loads(output)["metrics"]["rollout/truncated_fraction"] == pytest.approx(5 / 7)
    assert "truncates 5 samples, which get the reward -1" in invoke(lengths_file, *settings)


GROUPS = [(1, [(1, 2), (0, 3)]), (2, [(1, 5), (0, 8)]), (2, [(0, 8), (0, 8)]), (10, [(1, 1), (1, 2)])]


def test_turn_limit_filtering_can_be_switched_either_way(tmp_path):
    batch = samples([(None, [(1, 2), (0, 3), (0, 6)])], turns=[1, 1, 3], out_of_turns=[0, 0, 1])
    run = store_run(
        tmp_path / "run", batch, "algorithm.estimator=dr_grpo", "mask.turn_limit_filtering=true", steps=1
    )
    filtered = invoke(run, "--json")
    assert column(filtered, "reasons") == [[], [], ["out_of_turns"]]
    assert column(filtered, "advantage") == [0.5, -0.5, 0]
    assert json.loads(filtered)["comparison"]["baseline"]["lost"] == {
        "out_of_turns": {"rows": 1, "tokens": 6}
    }
    unfiltered = invoke(run, "mask.turn_limit_filtering=false", "--json")
    assert column(unfiltered, "advantage") == pytest.approx([2 / 3, -1 / 3, -1 / 3])
    # Under a lower cap, its tokens would have run out before its turns.
    assert column(invoke(run, "rollout.max_new_tokens=4", "--json"), "reasons") == [[], [], []]


def test_turn_limit_filtering_needs_the_column_somewhere_in_the_file(tmp_path):
    file, rows = tmp_path / "rows.jsonl", [ROW | {"reward": 1, "step": step} for step in (1, 2, 2)]
    file.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="needs the column out_of_turns"):
        invoke(file, "mask.turn_limit_filtering=true")
    config = Config(rollout={"from_file": str(file)}, mask={"turn_limit_filtering": True})
    with pytest.raises(InputError, match="needs the column out_of_turns"):
        RecordedSource.read_data(config, None)
    rows[2]["out_of_turns"] = True
    file.write_text("\n".join(map(json.dumps, rows)))
    assert column(invoke(file, "mask.turn_limit_filtering=true", "--json"), "sample_mask") == [1, 1, 0]


def test_masked_samples_are_counted_by_difficulty_and_task(tmp_path):
    run = store_run(tmp_path, samples(GROUPS, task=list("aaaabbbb")), steps=1)
    sides = json.loads(invoke(run, "mask.overlong_filtering=true", "--json"))["comparison"]
    before, after = (sides[side]["hidden"] for side in ("baseline", "replayed"))
    assert list(after["difficulty"]) == ["1", "2", "10"]
    assert after["difficulty"]["2"] == {
        "samples": 4,
        "masked": 3,
        "groups": 2,
        "groups_without_signal": 2,
        "tokens": 29,
        "masked_tokens": 24,
        "wasted_tokens": 29,
    }
    assert [counts["wasted_tokens"] for counts in before["difficulty"].values()] == [0, 16, 3]
    assert {task: counts["masked"] for task, counts in after["task"].items()} == {"a": 1, "b": 2}
    lines = [line.split() for line in invoke(run, "mask.overlong_filtering=true").splitlines()]
    assert ["2", "2", "0%", "->", "75%", "50%", "->", "100%", "55%", "->", "100%"] in lines
    with pytest.raises(InputError, match="--difficulty: no sample has level"):
        invoke(run, "--difficulty=level")


def test_without_a_column_difficulty_is_measured_on_the_stored_rewards(tmp_path):
    run = store_run(tmp_path, samples([(None, group) for _, group in GROUPS]), steps=1)
    hidden = json.loads(invoke(run, "rollout.max_new_tokens=1", "--json"))["comparison"]["replayed"]["hidden"]
    groups = {name: counts["groups"] for name, counts in hidden["difficulty"].items()}
    assert groups == {"all right": 1, "up to half right": 2, "none right": 1}


def test_many_numeric_difficulty_levels_become_ranges():
    names = level_names({*map(float, range(16)), "Level 10", "Level 2"})
    assert list(names.values())[:3] == ["0 to 1", "0 to 1", "2 to 3"]
    assert list(names)[-2:] == ["Level 2", "Level 10"]


def test_a_sweep_is_replayed_arm_by_arm(tmp_path, caplog):
    for arm, filtering in (("on", "true"), ("off", "false")):
        for seed in (0, 1):
            store_run(
                tmp_path / arm / f"seed-{seed}", samples(GROUPS), f"mask.overlong_filtering={filtering}"
            )
    (tmp_path / "on" / "seed-2" / "logs").mkdir(parents=True)
    arms = json.loads(invoke(tmp_path, "--json"))["arms"]
    assert {arm: result["metrics"]["mask/num_valid_samples"] for arm, result in arms.items()} == {
        "off": 32,
        "on": 20,
    }
    assert "== on ==\n20 of 32 samples train, in 4 steps" in invoke(tmp_path)
    assert "seed-2 holds no rollouts" in caplog.text


def test_a_supervised_run_replays_without_advantages(tmp_path):
    run = store_supervised_run(tmp_path)
    output = invoke(run, "--json")
    assert column(output, "sample_mask") == [1, 1, 0]
    assert column(output, "advantage") == [None] * 3
    for overrides in ([], ["rollout.max_new_tokens=2"]):
        text = invoke(run, *overrides)
        assert "2 of 3 samples train" in text and "masked: prompt" in text
        assert "advantage" not in text


REWARDS = """
def again(solution_str, ground_truth, extra_info, bonus=0):
    if solution_str == "!":
        raise KeyError("no good")
    right = solution_str in ground_truth
    return {"score": right + bonus, "cases": len(extra_info["cases"]), "mask_sample": extra_info["truncated"]}

def broken(solution_str):
    raise KeyError("no good")
"""


@pytest.fixture
def graded(tmp_path):
    """A run's file of one group, whose `extra_info` is too large to repeat."""
    prompt = Prompt([{"role": "user", "content": "q"}], ["4", "7"], extra_info={"cases": "x" * 20_000})
    script = (
        sampled_turn("7 </s>"),
        sampled_turn("5 5 </s>"),
        sampled_turn("4", truncated=True),
        sampled_turn("! </s>"),
    )
    batch = Harness(tmp_path)(*script, samples=4, prompt=prompt)
    assert list(map(bool, batch.extra_info)) == [True, False, False, False]
    (tmp_path / "rewards.py").write_text(REWARDS)
    return store_run(tmp_path / "run", batch, "algorithm.estimator=dr_grpo", "reward.workers=1", steps=1)


def test_a_new_reward_grades_the_stored_text(graded, tmp_path, caplog):
    settings = [f"reward.function={tmp_path}/rewards.py:again", "reward.kwargs.bonus=2"]
    output = invoke(graded, *settings, "--json")
    assert column(output, "advantage") == [0.5, -0.5, 0, 0]
    assert column(output, "reasons") == [[], [], ["env"], ["reward_error"]]
    metrics = json.loads(output)["metrics"]
    assert (metrics["reward/mean"], metrics["reward/cases"]) == (pytest.approx(8 / 3), 20_000)
    assert "1 of 4 gradings failed" in caplog.text
    assert column(invoke(graded, *settings, "rollout.max_new_tokens=2", "--json"), "advantage")[:2] == [
        1.5,
        -1.5,
    ]


def test_a_function_that_needs_the_missing_answers_is_refused(file, tmp_path):
    (tmp_path / "exact.py").write_text(
        "def reward(solution_str, ground_truth): return solution_str == ground_truth"
    )
    file.write_text(json.dumps(ROW | {"reward": 1, "response_text": "4"}))
    with pytest.raises(InputError, match="got None, and it found every sample wrong"):
        invoke(file, f"reward.function={tmp_path}/exact.py:reward", "reward.workers=1")


def test_what_cannot_be_graded_again_is_refused(graded, file, tmp_path):
    with pytest.raises(InputError, match="a replay has no tokenizer"):
        invoke(graded, "reward.special_tokens=true")
    with pytest.raises(InputError, match=r"4 of 4 gradings failed(.|\n)*no good"):
        invoke(graded, f"reward.function={tmp_path}/rewards.py:broken")
    with pytest.raises(InputError, match="has no function or class 'agian'"):
        invoke(graded, f"reward.function={tmp_path}/rewards.py:agian")
    for row, message in (
        ({}, "needs response_text"),
        ({"response_text": "4"}, "arithmetic needs ground_truth"),
        ({"response_mask": [1, 0]}, "several turns"),
    ):
        file.write_text(json.dumps(ROW | {"reward": 0} | row))
        with pytest.raises(InputError, match=message):
            invoke(file, "reward.function=arithmetic")
