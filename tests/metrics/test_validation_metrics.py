import itertools
import random
import statistics

import pytest

from megarl.batch import Batch
from megarl.metrics.validation_metrics import validation_metrics
from tests.metrics.test_batch_metrics import NAN, make_batch


def test_each_data_source_has_its_own_metrics():
    batch = make_batch(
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
    too_long = make_batch([NAN], loss_multiplier=[0])  # never sampled, so it counts nowhere
    batch = Batch.cat([make_batch(graded + failures, components={"accuracy": accuracy + failures}), too_long])
    metrics = validation_metrics(batch)
    assert (metrics["val/reward/mean"], metrics["val/reward/accuracy"]) == pytest.approx((mean, 0.2))
    assert metrics["val/num_failed_gradings"] == len(failures)


@pytest.mark.parametrize("seed", range(10))
def test_pass_at_k_never_falls_when_gradings_fail(seed):
    rewards = random.Random(seed).choices([1, 0, 0, NAN], k=24)
    metrics = validation_metrics(make_batch(rewards, group=[row // 4 for row in range(24)]))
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
def test_pass_at_k_needs_an_accuracy_or_a_binary_reward(rewards, components, rate):
    assert validation_metrics(make_batch(rewards, components=components)).get("val/pass@1") == rate


def test_a_source_with_only_a_continuous_reward_stays_out_of_pass_at_k():
    metrics = validation_metrics(make_batch([1, 0, 1, 0.9], group=[0, 0, 1, 1], data_source=list("aabb")))
    assert metrics["val/pass@1"] == metrics["val/a/pass@1"] == 0.5 and "val/b/pass@1" not in metrics


def test_one_source_and_one_sample_a_prompt_give_no_breakdown_and_no_pass_at_k():
    metrics = validation_metrics(make_batch([1, 0], group=[0, 1], data_source=["a", "a"], truncated=[0, 1]))
    assert metrics == {
        "val/reward/mean": 0.5,
        "val/truncated_fraction": 0.5,
        "val/looping_fraction": 0,
        "val/response_length": 2,
        "val/num_failed_gradings": 0,
    }
