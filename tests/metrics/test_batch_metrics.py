import math
import statistics

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch, Ragged
from megarl.config import Config
from megarl.metrics.batch_metrics import batch_metrics, logprob_gap_metrics, reward_metrics
from megarl.metrics.validation_metrics import validation_metrics

NAN = math.nan


def make_batch(reward, **fields):
    rows = len(reward)
    required = {"group": [0] * rows, "prompt_ids": [[1]] * rows, "response_ids": [[2, 3]] * rows}
    return Batch(reward=reward, **required | fields)


def training_metrics(batch, **settings):
    config = Config(**settings)
    return batch_metrics(add_advantages(apply_mask(batch, config), config), config)


def test_the_mean_and_the_largest_logprob_gap_leave_out_unknown_tokens():
    logprobs = {"logprobs": [[-1, NAN], [-1, -2], [-9, -9]], "old_logprobs": [[-2, -9], [-1, -7], [NAN, NAN]]}
    metrics = logprob_gap_metrics(make_batch([0, 0, 0], **logprobs))
    assert metrics == {"rollout/logprob_gap": 2, "rollout/logprob_gap_max": 5}


def test_mask_counts_and_raw_reward_means():
    batch = make_batch(
        [1, 0, 4, NAN, NAN, 0],
        group=[0, 0, 0, 1, 2, 1],
        response_ids=[[2], [2], [2] * 6, [2], [], [2]],
        components={"format": [1, NAN, 0, NAN, NAN, NAN], "never": [NAN] * 6},
        mask_sample=[0, 0, 1, 0, 0, 0],
        truncated=[0, 0, 1, 0, 0, 0],
        loss_multiplier=[1, 1, 1, 1, 0, 1],
    )
    outcomes = {
        "reward/mean": 1.25,
        "reward/format": 0.5,
        "rollout/truncated_fraction": 0.2,
        "rollout/looping_fraction": 0,
        "rollout/response_length": 2,
        "rollout/response_length_max": 6,
        "rollout/reward_std": statistics.stdev([1, 0, 4, 0]),
        "rollout/reward_min": 0,
        "rollout/reward_max": 4,
        "rollout/num_failed_gradings": 1,
    }
    counts = {
        "mask/num_samples": 6,
        "mask/num_valid_samples": 3,
        "mask/num_prompt_filtered": 1,
        "mask/num_mask_sample_filtered": 1,
        "mask/num_truncated_filtered": 1,
        "mask/num_out_of_turns_filtered": 0,
        "mask/num_reward_error_filtered": 1,
        "mask/num_mismatch_filtered": 0,
        "mask/num_custom_filtered": 0,
        "advantage/num_groups": 3,
        "advantage/num_groups_without_signal": 2,
    }
    metrics = training_metrics(batch, mask={"overlong_filtering": True}, algorithm={"estimator": "dr_grpo"})
    assert metrics == pytest.approx(outcomes | counts | {"advantage/mean": 0, "advantage/std": 0.5})
    assert all(type(metrics[name]) is int for name in counts)
    assert reward_metrics(batch) == pytest.approx(outcomes)


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("estimator", ["grpo", "reinforce_pp"])
def test_a_mean_of_nothing_is_left_out(rows, estimator):
    metrics = training_metrics(make_batch([NAN] * rows), algorithm={"estimator": estimator})
    assert all(map(math.isfinite, metrics.values()))
    assert "reward/mean" not in metrics and metrics["mask/num_valid_samples"] == 0
    assert validation_metrics(make_batch([NAN] * rows)).get("val/reward/mean") == (0 if rows else None)


def test_token_metrics_cover_the_sampled_tokens_of_unmasked_rows():
    batch = make_batch(
        [1, 0, 5],
        mask_sample=[0, 0, 1],
        response_mask=[[1, 1], [0, 1], [1, 1]],
        values=[[0.5, 1], [NAN, 0.25], [9, 9]],
        old_logprobs=[[-1, -1], [NAN, -1], [0, 0]],
        ref_logprobs=[[-2, -3], [NAN, -4], [-math.inf, -9]],
    )
    metrics = training_metrics(batch, algorithm={"estimator": "gae", "kl_estimator": "k1"})
    explained = 1 - statistics.variance([0.5, 0, -0.25]) / statistics.variance([1, 1, 0])
    assert metrics["critic/explained_variance"] == pytest.approx(explained)
    assert (metrics["actor/kl"], metrics["advantage/std"]) == pytest.approx((2, 1))
    assert "critic/explained_variance" not in training_metrics(
        batch.select([0]), algorithm={"estimator": "gae"}
    )


def test_an_integer_response_mask_gives_the_same_metrics_as_a_boolean_one():
    ones = Ragged(torch.ones(64 * 16_384, dtype=torch.int64), torch.full((64,), 16_384))
    mask = ones.like(torch.arange(64 * 16_384) % 2)
    batch = make_batch(range(64), response_ids=ones, old_logprobs=ones, ref_logprobs=ones)
    as_bool = batch.replace(response_mask=mask.like(mask.values.bool()))
    assert training_metrics(batch.replace(response_mask=mask)) == training_metrics(as_bool)


def test_a_huge_component_does_not_zero_its_groups_advantages():
    batch = make_batch([0, 0], components={"size": [1e200, 0]})
    metrics = training_metrics(batch, algorithm={"estimator": "gdpo", "component_weights": {"size": 1}})
    assert metrics["advantage/std"] == pytest.approx(1)


def test_turns_and_calls_are_means_over_the_episodes_that_have_turns():
    batch = make_batch(
        [0] * 5,
        group=[0, 0, 0, 1, 2],
        episode=[0, 0, 1, -1, -1],
        task=["agent", "agent", "agent", "game", "sums"],
        turns=[5, 5, 2, 2, 0],
        tool_calls=[4, 4, 2, 0, -1],
        broken_calls=[3, 3, 0, 0, -1],
        out_of_turns=[1, 1, 0, 0, 0],
    )

    def logged(metrics, prefix):
        names = ("turns", "tool_calls", "broken_calls", "out_of_turns_fraction")
        return [metrics.get(prefix + name) for name in names]

    assert logged(training_metrics(batch), "rollout/") == [3, 2, 1, 1 / 3]
    assert logged(validation_metrics(batch), "val/") == [2.75, 1.5, 0.75, 0.25]  # each prompt counts once
    for metrics, section in ((training_metrics(batch), "rollout"), (validation_metrics(batch), "val")):
        assert logged(metrics, f"task/agent/{section}/") == [3.5, 3, 1.5, 0.5]
        assert logged(metrics, f"task/sums/{section}/") == [None] * 4
    older = batch.without("tool_calls", "broken_calls", "out_of_turns")
    assert logged(training_metrics(older), "rollout/") == [3, None, None, None]
