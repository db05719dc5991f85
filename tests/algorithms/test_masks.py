import itertools
import math
import random
import statistics

import pytest

from megarl.algorithms import (
    add_advantages,
    apply_mask,
    check_plugins,
    has_gradient,
    informative_groups,
    loss_shares,
    loss_weights,
)
from megarl.batch import Batch
from megarl.batch.mask_reasons import named_reasons, reason_names
from megarl.config import Config, load_config
from megarl.errors import InputError
from megarl.metrics.batch_metrics import batch_metrics


def make(reward, **fields):
    rows = len(reward)
    required = {"group": [0] * rows, "prompt_ids": [[1]] * rows, "response_ids": [[2, 3]] * rows}
    return Batch(reward=reward, **required | fields)


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo", "gdpo", "gae", "reinforce_pp"])
@pytest.mark.parametrize(("filtering", "training"), [(True, 1), (False, 2)])
def test_the_eight_combinations(estimator, filtering, training):
    flag, truncated, multiplier = zip(*itertools.product([0, 1], repeat=3), strict=True)
    batch = make(range(8), mask_sample=flag, truncated=truncated, loss_multiplier=multiplier)
    config = Config(
        algorithm={"estimator": estimator, "component_weights": {"score": 1}, "entropy_coef": 0.1},
        mask={"overlong_filtering": filtering},
    )
    batch = add_advantages(apply_mask(batch.replace(values=[[0.1, 0.2]] * 8), config), config)
    assert batch.sample_mask.sum() == has_gradient(batch, config).sum() == training
    assert loss_weights(batch, config).count_nonzero() == training
    assert batch.truncated.sum() == batch.mask_sample.sum() == 4


def test_every_reason_and_who_votes():
    batch = make(
        [1, math.nan, 1, 1, math.inf, 1, math.nan],
        loss_multiplier=[0.5, 0, 1, 1, 1, 1, 1],
        mask_sample=[0, 0, 1, 1, 0, 0, 1],
        truncated=[0, 0, 0, 1, 0, 0, 0],
        logprob_gap=[0.5, math.nan, 0, 0, 0, 0.6, math.nan],
    )
    mask = {
        "overlong_filtering": True,
        "max_logprob_gap": 0.5,
        "keep_in_baseline": ["env", "mismatch", "env"],
    }
    batch = apply_mask(batch, Config(mask=mask))
    expected = ["", "prompt", "env", "env truncated", "reward_error", "mismatch", "env reward_error"]
    assert reason_names(batch.reasons) == [names.split() for names in expected]
    assert batch.sample_mask.tolist() == [0.5, 0, 0, 0, 0, 0, 0]
    assert batch.votes.tolist() == [1, 0, 1, 0, 0, 1, 0]


def test_switches_that_are_off_mask_nothing():
    batch = make([1], mask_sample=[1], truncated=[1], logprob_gap=[math.inf])
    assert apply_mask(batch, Config(mask={"env_flags": False})).sample_mask.tolist() == [1]


def random_episodes(rng):
    return [
        {
            "group": group,
            "episode": number,
            "task": "ab"[group % 2],
            "reward": rng.randrange(2),
            "truncated": rng.random() < 0.2,
            "out_of_turns": rng.random() < 0.4,
            "row_tokens": [rng.randint(1, 5) for _ in range(rng.randint(1, 3))],
        }
        for group in range(12)
        for number in range(4)
    ]


@pytest.mark.parametrize("kept", [[], ["out_of_turns"], ["truncated"], ["out_of_turns", "truncated"]])
@pytest.mark.parametrize("filters", [["out_of_turns"], ["out_of_turns", "truncated"], []])
def test_turn_limit_filtering_against_a_naive_loop(filters, kept):
    rng = random.Random(repr((filters, kept)))
    episodes = random_episodes(rng)
    rows = [(episode, tokens) for episode in episodes for tokens in episode["row_tokens"]]
    rng.shuffle(rows)
    fields = {name: [episode[name] for episode, _ in rows] for name in episodes[0].keys() - {"row_tokens"}}
    config = Config(
        algorithm={"estimator": "dr_grpo", "loss_aggregation": "token_mean"},
        mask={
            "turn_limit_filtering": "out_of_turns" in filters,
            "overlong_filtering": "truncated" in filters,
            "keep_in_baseline": kept,
        },
    )
    batch = make(**fields, response_ids=[[2] * tokens for _, tokens in rows])
    batch = add_advantages(apply_mask(batch, config), config)

    def reasons(episode):
        return {name for name in filters if episode[name]}

    trained_tokens = sum(tokens for episode, tokens in rows if not reasons(episode))
    weights, informative, names = loss_weights(batch, config), informative_groups(batch), named_reasons(batch)
    for row, (episode, _) in enumerate(rows):
        group = [other for other in episodes if other["group"] == episode["group"]]
        baseline = [other["reward"] for other in group if reasons(other) <= set(kept)]
        trains = not reasons(episode)
        assert set(names[row]) == reasons(episode)
        assert weights[row] == pytest.approx(trains / trained_tokens)
        advantage = episode["reward"] - statistics.fmean(baseline) if trains else 0
        assert batch.advantage[row] == pytest.approx(advantage)
        assert informative[row] == (len(set(baseline)) > 1 and not all(map(reasons, group)))
    metrics = batch_metrics(batch, config)
    for prefix, tasks in {"": "ab", "task/a/": "a", "task/b/": "b"}.items():
        masked = sum("out_of_turns" in reasons(episode) for episode in episodes if episode["task"] in tasks)
        assert metrics[f"{prefix}mask/num_out_of_turns_filtered"] == masked

    # A streamed update sees one group at a time, and divides at the end.
    groups = [apply_mask(batch.select(batch.group == group), config) for group in range(12)]
    assert sum(loss_shares(group, config)[1] for group in groups) == trained_tokens


def test_own_rule(tmp_path):
    (tmp_path / "rules.py").write_text("def high(b): return b.reward > 1\ndef broken(b): return True\n")
    batch = apply_mask(make([1, 2]), Config(mask={"rules": f"{tmp_path}/rules.py:high"}))
    assert named_reasons(batch) == [[], ["custom", "high"]]
    assert batch.votes.tolist() == [True, False]
    with pytest.raises(InputError, match="a bool for each"):
        apply_mask(batch, Config(mask={"rules": f"{tmp_path}/rules.py:broken"}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": {"estimator": "gpro"}}, "algorithm.estimator.*did you mean"),
        ({"algorithm": {"loss": "no_such_module:f"}}, "algorithm.loss: cannot import"),
        ({"mask": {"rules": "math:nothing"}}, "mask.rules"),
    ],
)
def test_bad_plugins_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        check_plugins(Config(**settings))


def test_dynamic_sampling_reads_the_voters_raw_rewards():
    config = Config(
        rollout={"max_new_tokens": 2}, reward={"overlong_buffer": 2}, mask={"keep_in_baseline": "env"}
    )
    # Only the penalty differs; rewards differ; one voter; no row trains; a masked voter differs.
    batch = make(
        [0, 0, 0, 1, 1, math.nan, 0, 1, 0, 1],
        group=[0, 0, 1, 1, 2, 2, 3, 3, 4, 4],
        response_ids=[[2]] + [[2, 3]] * 9,
        mask_sample=[0, 0, 0, 0, 0, 0, 1, 1, 1, 0],
    )
    batch = add_advantages(apply_mask(batch, config), config)
    assert batch.advantage[0] > 0
    assert informative_groups(batch).tolist() == [0, 0, 1, 1, 0, 0, 0, 0, 1, 1]


def test_rules_are_counted_by_name_and_may_vote(tmp_path):
    (tmp_path / "rules.py").write_text(
        "def high(b): return b.reward > 1\n"
        "def odd(b): return b.reward % 2 == 1\n"
        "def env(b): return b.reward > 3\n"
    )
    specs = [f"{tmp_path}/rules.py:{name}" for name in ("high", "odd", "env")]
    config = Config(mask={"rules": specs, "keep_in_baseline": ["high", "env"]})
    batch = add_advantages(apply_mask(make(range(5)), config), config)
    assert [names[1:] for names in named_reasons(batch)] == [[], ["odd"], ["high"], ["high", "odd"], ["high"]]
    assert batch.votes.tolist() == [True, False, True, False, False]  # a rule is not the built-in `env`
    assert batch.advantage.tolist() == pytest.approx([-0.707, 0, 0, 0, 0], abs=1e-3)
    counts = {name: n for name, n in batch_metrics(batch, config).items() if name.endswith("_filtered") and n}
    assert counts == {"mask/num_custom_filtered": 4, "mask/num_high_filtered": 3, "mask/num_odd_filtered": 2}
    with pytest.raises(InputError, match=r"mask\.keep_in_baseline: .* not hihg; did you mean high"):
        load_config(None, [f"mask.rules={specs[0]}", "mask.keep_in_baseline=hihg"])
