"""A streamed run with an environment under turn limit filtering, on a real engine, and its replay."""

import json

import pandas
import pytest

from megarl.algorithms.streaming import why_not_streamed
from megarl.analysis.replay import replay_rollouts
from megarl.config import load_config
from megarl.controller import runs
from tests.support.workers import ON_CPU, ROOT, read_metrics

pytestmark = pytest.mark.workers


@pytest.mark.slow
def test_episodes_out_of_turns_do_not_train_and_a_replay_grades_them_as_the_run_did(ray, live_run, tmp_path):
    run = tmp_path / "run"
    settings = [
        f"run={{dir: {run}, steps: 2}}",
        "rollout={prompts_per_step: 3, samples_per_prompt: 12, max_turns: 2, max_new_tokens: 20}",
        f"rollout.environment={ROOT}/tests/support/user_code.py:Echo",  # it never ends an episode itself
        "rollout.stop=[w20,w21,w22,w23,w24,w25,w26,w27]",
        "algorithm={estimator: dr_grpo, dynamic_sampling: true, max_refills: 8}",
        "mask={turn_limit_filtering: true, env_flags: false}",
    ]
    config = load_config(None, [*live_run, *ON_CPU, *settings])
    assert why_not_streamed(config) is None and runs.train(config) == 2

    rows = pandas.read_parquet(run / "rollouts")
    graded = rows.reward.notna()
    assert rows.out_of_turns[graded].equals(~rows.truncated[graded]) and rows.out_of_turns.any()
    trains = graded & ~rows.out_of_turns
    assert trains.equals(rows.sample_mask > 0)
    baseline = rows.reward.where(trains).groupby(rows.group).transform("mean")
    assert rows.advantage.tolist() == pytest.approx((rows.reward - baseline).where(trains, 0).tolist())
    roles = [[message["role"] for message in json.loads(text)] for text in rows.messages]
    assert roles == [["user", "assistant"] * turns for turns in rows.turns]
    for metrics, (_, step) in zip(read_metrics(run), rows.groupby("step"), strict=True):
        assert metrics["mask/num_out_of_turns_filtered"] == step.out_of_turns.sum()
        assert metrics["actor/grad_norm"] > 0 and 1 <= metrics["rollout/turns"] <= 2

    replayed = replay_rollouts(run, [f"reward.function={config.reward.function}"])
    assert replayed.comparison["regraded"] == graded.sum()
    assert [row["advantage"] for row in replayed.rows] == pytest.approx(rows.advantage.tolist(), abs=1e-12)
    assert replayed.metrics == replay_rollouts(run).metrics
