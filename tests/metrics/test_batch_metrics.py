import itertools
import math
import random
import statistics

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch, Ragged
from megarl.config import Config
from megarl.metrics.batch_metrics import batch_metrics, reward_metrics, validation_metrics

NAN = math.nan


def make(reward, **fields):
    rows = len(reward)
    required = {"group": [0] * rows, "prompt_ids": [[1]] * rows, "response_ids": [[2, 3]] * rows}
    return Batch(reward=reward, **required | fields)


def measure(batch, **settings):
    config = Config(**settings)
    return batch_metrics(add_advantages(apply_mask(batch, config), config), config)


def test_counts_and_raw_means():
    batch = make(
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
        "rollout/num_failed_gradings": 1,
    }
    counts = {
        "mask/num_samples": 6,
        "mask/num_valid_samples": 3,
        "mask/num_prompt_filtered": 1,
        "mask/num_mask_sample_filtered": 1,
        "mask/num_truncated_filtered": 1,
        "mask/num_reward_error_filtered": 1,
        "mask/num_mismatch_filtered": 0,
        "mask/num_custom_filtered": 0,
        "advantage/num_groups": 3,
        "advantage/num_groups_without_signal": 2,
    }
    metrics = measure(batch, mask={"overlong_filtering": True}, algorithm={"estimator": "dr_grpo"})
    assert metrics == pytest.approx(outcomes | counts | {"advantage/mean": 0, "advantage/std": 0.5})
    assert all(type(metrics[name]) is int for name in counts)
    assert reward_metrics(batch) == pytest.approx(outcomes)


@pytest.mark.parametrize("rows", [0, 2])
@pytest.mark.parametrize("estimator", ["grpo", "reinforce_pp"])
def test_nothing_to_average(rows, estimator):
    metrics = measure(make([NAN] * rows), algorithm={"estimator": estimator})
    assert all(map(math.isfinite, metrics.values()))
    assert "reward/mean" not in metrics and metrics["mask/num_valid_samples"] == 0
    assert validation_metrics(make([NAN] * rows)).get("val/reward/mean") == (0 if rows else None)


def test_token_metrics_cover_the_sampled_tokens_of_unmasked_rows():
    batch = make(
        [1, 0, 5],
        mask_sample=[0, 0, 1],
        response_mask=[[1, 1], [0, 1], [1, 1]],
        values=[[0.5, 1], [NAN, 0.25], [9, 9]],
        old_logprobs=[[-1, -1], [NAN, -1], [0, 0]],
        ref_logprobs=[[-2, -3], [NAN, -4], [-math.inf, -9]],
    )
    metrics = measure(batch, algorithm={"estimator": "gae", "kl_estimator": "k1"})
    explained = 1 - statistics.variance([0.5, 0, -0.25]) / statistics.variance([1, 1, 0])
    assert metrics["critic/explained_variance"] == pytest.approx(explained)
    assert (metrics["actor/kl"], metrics["advantage/std"]) == pytest.approx((2, 1))
    assert "critic/explained_variance" not in measure(batch.select([0]), algorithm={"estimator": "gae"})


def test_long_rows_with_an_integer_mask():
    ones = Ragged(torch.ones(64 * 16_384, dtype=torch.int64), torch.full((64,), 16_384))
    mask = ones.like(torch.arange(64 * 16_384) % 2)
    batch = make(range(64), response_ids=ones, old_logprobs=ones, ref_logprobs=ones)
    as_bool = batch.replace(response_mask=mask.like(mask.values.bool()))
    assert measure(batch.replace(response_mask=mask)) == measure(as_bool)


def test_validation_by_source():
    batch = make(
        [0.1] * 6 + [1, 0, NAN, 0, 0, 0],
        group=[0] * 6 + [1] * 6,
        data_source=["a"] * 6 + ["b"] * 6,
        components={"accuracy": [1, 1, 0, 0, 0, 0] + [NAN] * 6},
        mask_sample=[1] * 12,
    )
    metrics = validation_metrics(batch)
    expected = {
        "val/reward/mean": 1.6 / 12,
        "val/reward/accuracy": 1 / 3,
        "val/num_failed_gradings": 1,
        "val/a/reward/mean": 0.1,
        "val/a/pass@1": 1 / 3,
        "val/a/pass@2": 1 - 6 / 15,
        "val/a/pass@4": 1 - 1 / 15,
        "val/a/pass@6": 1,
        "val/b/pass@2": 1 / 3,
        "val/b/pass@6": 1,
        "val/pass@2": (1 - 6 / 15 + 1 / 3) / 2,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert "val/b/reward/accuracy" not in metrics


@pytest.mark.parametrize(("right", "wrong", "mean"), [(1, 0, 0.2), (1, -1, -0.6), (-2, -5, -4.4)])
def test_a_failed_grading_counts_as_wrong_in_validation(right, wrong, mean):
    graded = [right, right] if wrong == 0 else [right, right, wrong]
    failures = [NAN] * (10 - len(graded))
    accuracy = [float(reward == right) for reward in graded]
    too_long = make([NAN], loss_multiplier=[0])  # never sampled, so it counts nowhere
    batch = Batch.cat([make(graded + failures, components={"accuracy": accuracy + failures}), too_long])
    metrics = validation_metrics(batch)
    assert (metrics["val/reward/mean"], metrics["val/reward/accuracy"]) == pytest.approx((mean, 0.2))
    assert metrics["val/num_failed_gradings"] == len(failures)


@pytest.mark.parametrize("seed", range(10))
def test_pass_at_k_never_falls_when_gradings_fail(seed):
    rewards = random.Random(seed).choices([1, 0, 0, NAN], k=24)
    metrics = validation_metrics(make(rewards, group=[row // 4 for row in range(24)]))
    rates = [rate for name, rate in metrics.items() if "pass@" in name]
    graded = [[reward == 1 for reward in rewards[i : i + 4]] for i in range(0, 24, 4)]
    pairs = [list(itertools.combinations(group, 2)) for group in graded]
    assert rates == sorted(rates)
    assert rates[1] == pytest.approx(statistics.mean(statistics.mean(map(max, draws)) for draws in pairs))


@pytest.mark.parametrize(
    ("rewards", "components", "rate"),
    [
        ([0.1, 0], {}, None),
        ([1, 0.9], {}, None),
        ([1, -1], {}, 0.5),
        ([0.1, 0.9], {"acc": [0, 1]}, 0.5),
        ([0.1, 0.9], {"accuracy": [0.1, NAN]}, 0),
    ],
)
def test_pass_at_k_needs_a_notion_of_right(rewards, components, rate):
    assert validation_metrics(make(rewards, components=components)).get("val/pass@1") == rate


def test_a_source_without_a_notion_of_right_stays_out_of_pass_at_k():
    metrics = validation_metrics(make([1, 0, 1, 0.9], group=[0, 0, 1, 1], data_source=list("aabb")))
    assert metrics["val/pass@1"] == metrics["val/a/pass@1"] == 0.5 and "val/b/pass@1" not in metrics


def test_a_huge_component_does_not_silence_its_group():
    batch = make([0, 0], components={"size": [1e200, 0]})
    metrics = measure(batch, algorithm={"estimator": "gdpo", "component_weights": {"size": 1}})
    assert metrics["advantage/std"] == pytest.approx(1)


def test_validation_of_one_source_and_one_sample():
    metrics = validation_metrics(make([1, 0], group=[0, 1], data_source=["a", "a"], truncated=[0, 1]))
    assert metrics == {
        "val/reward/mean": 0.5,
        "val/truncated_fraction": 0.5,
        "val/looping_fraction": 0,
        "val/response_length": 2,
        "val/num_failed_gradings": 0,
    }
