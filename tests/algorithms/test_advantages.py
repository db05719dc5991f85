import math
import random
import statistics

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask, gae, has_gradient
from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import InputError

GROUP_ESTIMATORS = ["grpo", "dr_grpo", "rloo", "gdpo"]
ESTIMATORS = [*GROUP_ESTIMATORS, "gae", "reinforce_pp"]


def make(reward, **fields):
    rows = len(reward)
    required = {"group": [0] * rows, "prompt_ids": [[1]] * rows, "response_ids": [[2]] * rows}
    return Batch(reward=reward, **required | fields)


def run(batch, config):
    return add_advantages(apply_mask(batch, config), config)


def advantages(batch, config):
    """A list for each row, of one number or one a token."""
    batch = run(batch, config)
    return batch.advantage[:, None].tolist() if "advantage" in batch else batch.token_advantages.tolist()


def assert_rows_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-9)


def everything_on(estimator):
    algorithm = {"estimator": estimator, "gamma": 0.98, "gae_lambda": 0.9, "bootstrap_truncated": True}
    if estimator == "gdpo":
        algorithm["component_weights"] = {"score": 0.5, "format": 2}
    else:
        algorithm |= {"kl_coef": 0.1, "kl_in": "reward", "kl_estimator": "k1"}
    return Config(
        algorithm=algorithm,
        rollout={"max_new_tokens": 80},
        reward={"overlong_buffer": 40, "overlong_penalty": 0.7},
        mask={"keep_in_baseline": "env", "max_logprob_gap": 1},
    )


def random_batch(seed, rows=24):
    """NaN stands wherever nothing may be read."""
    rng = random.Random(seed)
    masks = [[rng.random() < 0.8 for _ in range(rng.choice([0, 1, 5, 50, 90]))] for _ in range(rows)]
    gaps = [rng.choice([0, 0, 0, 0, 2]) for _ in range(rows)]

    def tokens():
        pairs = zip(masks, gaps, strict=True)
        return [[-rng.random() if on and not gap else math.nan for on in mask] for mask, gap in pairs]

    def column(*choices):
        return [rng.choice(choices) for _ in range(rows)]

    return make(
        column(0, 1, 0.3, -2, 1, math.nan),
        group=column(-3, 5, 5, 10**12, 10**12, 7, 8),
        response_ids=[[2] * len(mask) for mask in masks],
        response_mask=masks,
        components={"format": column(0, 1, 2, math.nan), "unused": column(0, 9)},
        mask_sample=column(0, 0, 0, 1),
        truncated=column(0, 1),
        loss_multiplier=column(1, 1, 1, 1, 0.5, 0),
        logprob_gap=gaps,
        values=tokens(),
        next_value=column(0.2, 0.9),
        old_logprobs=tokens(),
        ref_logprobs=tokens(),
    )


def naive_group(estimator, rewards, groups):
    """`rewards` maps each voter to its reward."""
    result = {}
    for i, reward in rewards.items():
        peers = [r for j, r in rewards.items() if groups[j] == groups[i]]
        if len(peers) < 2:
            result[i] = 0
        elif estimator == "rloo":
            result[i] = reward - (sum(peers) - reward) / (len(peers) - 1)
        else:
            scale = statistics.stdev(peers) + 1e-6 if estimator == "grpo" else 1
            result[i] = (reward - statistics.mean(peers)) / scale
    return result


def naive_whiten(values):
    mean, variance = statistics.mean(values.values()), statistics.variance(values.values())
    return {key: (value - mean) / math.sqrt(variance + 1e-8) for key, value in values.items()}


def naive(batch, estimator):
    """The advantages and returns under `everything_on`."""
    rows, groups, raw = range(len(batch)), batch.group.tolist(), batch.reward.tolist()
    voters = [i for i in rows if batch.loss_multiplier[i] and not batch.logprob_gap[i] and raw[i] == raw[i]]
    trains = [i in voters and not batch.mask_sample[i] for i in rows]
    masks, values = batch.response_mask.tolist(), batch.values.tolist()
    old, ref = batch.old_logprobs.tolist(), batch.ref_logprobs.tolist()
    overlong = {i: min(max(len(masks[i]) - 40, 0) / 40, 1) for i in voters}
    kl = {i: {t: 0.1 * (old[i][t] - ref[i][t]) for t, on in enumerate(masks[i]) if on} for i in voters}
    if estimator == "gdpo":
        total, formats = dict.fromkeys(voters, 0), batch.components["format"].tolist()
        for weight, column in ((0.5, raw), (2, formats), (-0.7, overlong)):
            having = {i: column[i] for i in voters if not math.isnan(column[i])}
            for i, advantage in naive_group("grpo", having, groups).items():
                total[i] += weight * advantage
        result = naive_whiten(total)
    elif estimator in GROUP_ESTIMATORS:
        shaped = {i: raw[i] - 0.7 * overlong[i] - sum(kl[i].values()) for i in voters}
        result = naive_group(estimator, shaped, groups)
    if estimator in GROUP_ESTIMATORS:
        return [[result[i] if trains[i] else 0] for i in rows], None
    result, returns = {}, [[0] * len(mask) for mask in masks]
    for i in voters:
        carried, following = 0, batch.next_value[i].item() if batch.truncated[i] else 0
        for t in reversed(kl[i]):
            reward = -kl[i][t] + (raw[i] - 0.7 * overlong[i] if t == max(kl[i]) else 0)
            if estimator == "gae":
                carried = reward + 0.98 * following - values[i][t] + 0.98 * 0.9 * carried
                following, returns[i][t] = values[i][t], carried + values[i][t]
            else:
                carried = reward + 0.98 * carried
            result[i, t] = carried
    result = naive_whiten(result)
    return [[result[i, t] if on and trains[i] else 0 for t, on in enumerate(masks[i])] for i in rows], returns


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_equals_a_naive_loop(estimator, seed):
    batch, config = random_batch(seed), everything_on(estimator)
    expected, returns = naive(batch, estimator)
    assert_rows_equal(advantages(batch, config), expected)
    if estimator == "gae":
        assert_rows_equal(run(batch, config).returns.tolist(), returns)
    assert run(batch, config).reward.allclose(random_batch(seed).reward, equal_nan=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_order_and_rows_that_do_not_vote_change_nothing(estimator, seed):
    batch, config = random_batch(seed), everything_on(estimator)
    whole = advantages(batch, config)
    voters = apply_mask(batch, config).votes.nonzero().flatten().tolist()
    assert len(voters) < len(batch)
    for rows in (voters, random.Random(seed).sample(range(len(batch)), len(batch))):
        assert_rows_equal(advantages(batch.select(rows), config), [whole[row] for row in rows])


@pytest.mark.parametrize("rows", [0, 1, 3])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_batch_without_voters(estimator, rows):
    assert advantages(make([math.nan] * rows), everything_on(estimator)) == [[0]] * rows


@pytest.mark.parametrize(
    ("batch", "settings", "expected"),
    [
        (make([1, 1, 0, 0], mask_sample=[0, 1, 0, 0]), {}, [1.155, 0, -0.577, -0.577]),
        (
            make([1, 1, 0, 0], mask_sample=[0, 1, 0, 0]),
            {"mask": {"keep_in_baseline": "env"}},
            [0.866, 0, -0.866, -0.866],
        ),
        (make([1, 3, 5], group=[0, 0, 1]), {}, [-0.707, 0.707, 0]),
        (make([-1, -1, math.nan]), {}, [0, 0, 0]),
    ],
)
def test_known_values(batch, settings, expected):
    assert run(batch, Config(**settings)).advantage.tolist() == pytest.approx(expected, abs=1e-3)


def test_gdpo_whitens_over_responses():
    config = Config(algorithm={"estimator": "gdpo", "component_weights": {"a": 1}})
    batch = make([0, 0], components={"a": [1, -1]}, response_ids=[[2], [2] * 9])
    assert run(batch, config).advantage.tolist() == pytest.approx([0.707, -0.707], abs=1e-3)
    assert run(batch.select([0]), config).advantage.tolist() == [0]


@pytest.mark.parametrize(
    ("name", "version", "message"),
    [("acuracy", 7, "did you mean accuracy"), ("format", 0, "component format, only accuracy, score")],
)
def test_gdpo_refuses_a_component_that_is_misspelt_or_absent_from_the_start(name, version, message):
    config = Config(algorithm={"estimator": "gdpo", "component_weights": {name: 1}})
    with pytest.raises(InputError, match=message):
        run(make([0, 1], components={"accuracy": [0, 1]}, weight_version=[version] * 2), config)


@pytest.mark.parametrize(
    ("rewards", "fields", "tasks"),
    [
        ([0, 1], {"weight_version": [7, 7]}, {}),
        ([math.nan, math.nan], {}, {}),
        ([0, 1], {"task": ["a", "a"]}, {"a": {}, "b": {}}),
    ],
)
def test_gdpo_goes_on_where_a_step_may_rightly_lack_a_component(caplog, rewards, fields, tasks):
    config = Config(algorithm={"estimator": "gdpo", "component_weights": {"format": 1}}, tasks=tasks)
    assert run(make(rewards, **fields), config).advantage.tolist() == [0, 0]
    assert "no row has the component format" in caplog.text


@pytest.mark.parametrize("estimator", GROUP_ESTIMATORS)
def test_equal_rewards_give_exactly_zero(estimator):
    config = Config(algorithm={"estimator": estimator, "component_weights": {"score": 1}})
    batch = run(make([0.1, 0.1, 0.1, 0.3, 0.9, 0.2], group=[0, 0, 0, 1, 1, 1]), config)
    assert has_gradient(batch, config).tolist() == [0, 0, 0, 1, 1, 1]


def test_equal_returns_whiten_to_exactly_zero():
    batch = make([0.1] * 3, response_ids=[[2], [], [2, 2]])
    assert advantages(batch, Config(algorithm={"estimator": "reinforce_pp"})) == [[0], [], [0, 0]]


def test_gae_carries_credit_across_observations():
    assert gae(torch.tensor([0, 1]), torch.zeros(2), 1, 0.95).tolist() == pytest.approx([0.95, 1])
    batch = make([1], response_ids=[[2, 3, 4]], response_mask=[[1, 0, 1]], values=[[0, math.nan, 0]])
    config = Config(algorithm={"estimator": "gae", "gae_lambda": 0.95})
    assert run(batch, config).returns.values.tolist() == pytest.approx([0.95, 0, 1])


@pytest.mark.parametrize(("bootstrap", "expected"), [(False, -0.5), (True, 0.3)])
def test_gae_on_a_truncated_row(bootstrap, expected):
    batch = make([0], response_ids=[[2, 3]], values=[[0.5, 0.5]], next_value=[0.8], truncated=[1])
    batch = run(batch, Config(algorithm={"estimator": "gae", "bootstrap_truncated": bootstrap}))
    assert (batch.returns.values - 0.5).tolist() == pytest.approx([expected] * 2)


@pytest.mark.parametrize("decay", [0, 0.5, 0.999, 1])
@pytest.mark.parametrize("length", [0, 32, 33, 1057])
def test_gae_across_block_boundaries(length, decay):
    rewards = torch.rand(length, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = [0]
    for reward in reversed(rewards.tolist()):
        expected.append(reward + decay * expected[-1])
    assert gae(rewards, torch.zeros(length), 1, decay).tolist() == pytest.approx(expected[:0:-1], abs=1e-9)


@pytest.mark.parametrize(
    ("fields", "algorithm", "message"),
    [
        ({}, {"estimator": "gae"}, "needs values"),
        ({"values": [[math.nan]]}, {"estimator": "gae"}, "finite values"),
        (
            {"values": [[0]], "truncated": [1]},
            {"estimator": "gae", "bootstrap_truncated": True},
            "next_value",
        ),
        ({"old_logprobs": [[0]]}, {"kl_coef": 1, "kl_in": "reward"}, "ref_logprobs"),
    ],
)
def test_missing_inputs(fields, algorithm, message):
    with pytest.raises(InputError, match=message):
        run(make([1], **fields), Config(algorithm=algorithm))


def test_own_estimator_sees_only_voters(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def rows(b, config): return b.reward - b.reward.mean()\n"
        "def tokens(b, config): return b.response_ids.like(b.response_ids.spread(b.reward))\n"
        "def broken(b, config): return b.reward / 0\n"
    )

    def config(name):
        return Config(algorithm={"estimator": f"{tmp_path}/mine.py:{name}"}, mask={"keep_in_baseline": "env"})

    batch = make(
        [math.nan, 1, 3], mask_sample=[0, 1, 0], response_ids=[[2, 2]] * 3, response_mask=[[0, 1]] * 3
    )
    assert advantages(batch, config("rows")) == [[0], [0], [1]]
    assert advantages(run(batch, Config()), config("tokens")) == [[0, 0], [0, 0], [0, 3]]
    with pytest.raises(InputError, match="not finite"):
        run(batch, config("broken"))
