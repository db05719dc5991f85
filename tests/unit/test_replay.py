import json
import statistics

import pytest
import typer
from typer.testing import CliRunner

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch
from megarl.batch.files import write_rollouts
from megarl.cli.replay import replay
from megarl.config import Config
from megarl.config.load import dump_config
from megarl.errors import InputError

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


def test_summary_with_overrides(file):
    assert invoke(file, "mask.overlong_filtering=true").startswith("3 of 6 samples train, in 2 steps\n")


def test_gae_needs_values(file):
    with pytest.raises(InputError, match=r"r\.jsonl, step 1: .*needs values"):
        invoke(file, "algorithm.estimator=gae")


def test_a_plugin_that_prints_does_not_spoil_the_json(file, tmp_path):
    (tmp_path / "rule.py").write_text("def rule(b):\n    print('hello')\n    return b.reward > 2\n")
    assert column(invoke(file, f"mask.rules={tmp_path}/rule.py:rule", "--json"), "reasons")[1] == ["custom"]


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


def test_what_filtering_would_change(lengths_file):
    result = json.loads(invoke(lengths_file, "mask.overlong_filtering=true", "--json"))
    before, after = result["comparison"]["baseline"], result["comparison"]["replayed"]
    assert before["lost"] == {"env": {"rows": 1, "tokens": 8}} and not before["overlaps"]
    assert after["lost"]["truncated"] == {"rows": 4, "tokens": 32}
    assert after["overlaps"] == {"env+truncated": {"rows": 1, "tokens": 8}}
    # 0.4 was above its group's mean of 0.35, and is below 0.7. The other group has one voter left.
    assert result["comparison"]["rows"] == {
        "cut": 0,
        "sign_changed": 1,
        "became_zero": 4,
        "became_nonzero": 0,
    }
    idle = "advantage/num_groups_without_signal"
    assert (before["metrics"][idle], result["metrics"][idle]) == (0, 1)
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
    assert "cuts 5 rows, which get the reward -1" in invoke(lengths_file, *settings)
