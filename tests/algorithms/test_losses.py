import math
import random

import pytest
import torch

from megarl.algorithms import (
    actor_loss,
    add_advantages,
    apply_mask,
    check_plugins,
    critic_loss,
    has_gradient,
    load_objective,
    loss_weights,
)
from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import InputError, LossError

AGGREGATIONS = ["token_mean", "sequence_mean", "constant_length"]
MASKED_SEQUENCES = {"importance": "mask", "importance_level": "sequence", "importance_floor": 0.9}
SAMPLE_MASK = [1, 0.5, 0, 1, 2, 1, 1, 1]
ADVANTAGES = [1.5, -1, math.nan, 0, -0.4, 0.8, -2, 1]


def make(masks, sample_mask, config, **fields):
    rows = len(masks)
    batch = Batch(
        group=[0] * rows,
        prompt_ids=[[1]] * rows,
        reward=[0] * rows,
        response_ids=[[2] * len(mask) for mask in masks],
        response_mask=masks,
        sample_mask=sample_mask,
        **fields,
    )
    return batch.replace(loss_weight=loss_weights(batch, config))


def configure(**algorithm):
    return Config(algorithm={"clip_high": 0.28} | algorithm, rollout={"max_new_tokens": 16})


def random_case(config, seed=0, per_token=False):
    """A batch, and the model's two outputs for each row. NaN stands wherever nothing may be read."""
    rng = random.Random(seed)
    masks = [[t == 0 or rng.random() < 0.7 for t in range(length)] for length in (6, 9, 4, 3, 1, 2, 12, 0)]

    def tokens():
        pairs = zip(masks, SAMPLE_MASK, strict=True)
        return [[-2 * rng.random() if on and weight else math.nan for on in mask] for mask, weight in pairs]

    fields = {name: tokens() for name in ("old_logprobs", "ref_logprobs", "logprobs", "values", "returns")}
    fields["logprobs"][0][0] = math.nan  # an EOS in place of a stop string
    if per_token:
        rows = zip(tokens(), ADVANTAGES, strict=True)
        fields["token_advantages"] = [[a * (x + 1) if x == x else 0 for x in row] for row, a in rows]
    else:
        fields["advantage"] = ADVANTAGES

    def output():
        rows = [[x for x, on in zip(*pair, strict=True) if on] for pair in zip(tokens(), masks, strict=True)]
        return [torch.tensor(row, dtype=torch.float64, requires_grad=True) for row in rows]

    return make(masks, SAMPLE_MASK, config, **fields), output(), output()


def sampled(batch, name, row):
    return batch.fields[name].rows()[row][batch.response_mask.rows()[row]].tolist()


def naive_aggregate(rows, aggregation):
    """`rows` holds each unmasked row's weight and token losses."""
    if aggregation == "token_mean":
        return sum(w * sum(losses) for w, losses in rows) / sum(w * len(losses) for w, losses in rows)
    means = [w * sum(losses) / (len(losses) if aggregation == "sequence_mean" else 16) for w, losses in rows]
    return sum(means) / sum(w for w, _ in rows)


def naive_importance_weight(old, engine, t, algorithm):
    tokens = range(len(old)) if algorithm.importance_level == "sequence" else [t]
    ratios = [math.exp(old[i] - engine[i]) for i in tokens if not math.isnan(engine[i])]
    if not ratios:
        return 1
    ratio = math.prod(ratios) ** (1 / len(ratios))
    if algorithm.importance == "mask":
        return ratio if algorithm.importance_floor <= ratio <= algorithm.importance_cap else 0
    return min(max(ratio, algorithm.importance_floor), algorithm.importance_cap)


def naive_actor_loss(batch, logprobs, entropy, algorithm):
    rows = []
    for i, weight in enumerate(SAMPLE_MASK):
        old, ref, engine = (sampled(batch, name, i) for name in ("old_logprobs", "ref_logprobs", "logprobs"))
        if not weight or not old:
            continue
        losses = []
        for t, logprob in enumerate(logprobs[i]):
            a = sampled(batch, "token_advantages", i)[t] if "token_advantages" in batch else ADVANTAGES[i]
            ratio = (logprob - old[t]).exp()
            if algorithm.loss == "gspo":
                ratio = ((logprobs[i].sum() - sum(old)) / len(old)).exp()
            bounded = min(max(ratio, 0.8), 1.28)
            if algorithm.loss == "cispo":
                loss = -min(max(ratio.item(), 0.8), 1.28) * a * logprob
            else:
                loss = max(-a * ratio, -a * bounded)
            if algorithm.dual_clip and a < 0:
                loss = min(loss, -a * algorithm.dual_clip)
            if algorithm.importance_cap:
                loss = loss * naive_importance_weight(old, engine, t, algorithm)
            d = logprob - ref[t]
            kl = d * d / 2 if algorithm.kl_estimator == "k2" else (-d).exp() + d - 1
            losses.append(loss - algorithm.entropy_coef * entropy[i][t] + algorithm.kl_coef * kl)
        rows.append((weight, losses))
    return naive_aggregate(rows, algorithm.loss_aggregation)


def assert_same_loss(actual, expected, inputs):
    ours, theirs = (
        [loss, *torch.autograd.grad(loss, inputs, materialize_grads=True)] for loss in (actual, expected)
    )
    assert torch.hstack(ours).tolist() == pytest.approx(torch.hstack(theirs).tolist(), abs=1e-10)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(
    ("algorithm", "per_token"),
    [
        ({}, False),
        ({"dual_clip": 1.5}, True),
        ({"loss": "gspo"}, False),
        ({"loss": "cispo"}, True),
        ({"importance_cap": 0.9, "entropy_coef": 0.1, "kl_coef": 0.3}, False),
        ({"kl_coef": 0.3, "kl_estimator": "k2"}, False),
        ({"importance": "mask", "importance_floor": 0.5, "kl_coef": 0.3}, True),
        ({"importance_floor": 0.9, "importance_cap": 1.1, "importance_level": "sequence"}, False),
        ({**MASKED_SEQUENCES, "loss": "gspo"}, False),
    ],
)
def test_actor_loss_equals_a_naive_loop(algorithm, per_token, aggregation):
    config = configure(loss_aggregation=aggregation, **algorithm)
    batch, logprobs, entropy = random_case(config, per_token=per_token)
    loss, sums = actor_loss(batch, torch.cat(logprobs), torch.cat(entropy), config)
    assert_same_loss(loss, naive_actor_loss(batch, logprobs, entropy, config.algorithm), logprobs + entropy)
    assert all(value.isfinite() and not value.requires_grad for value in sums.values())


@pytest.mark.parametrize("clip", [None, 0.2])
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_critic_loss_equals_a_naive_loop(aggregation, clip):
    config = configure(loss_aggregation=aggregation)
    config = config.updated({"critic.value_clip": clip})
    batch, values, _ = random_case(config)
    rows, clipped = [], 0
    for i, weight in enumerate(SAMPLE_MASK):
        losses = []
        for value, old, target in zip(
            values[i], sampled(batch, "values", i), sampled(batch, "returns", i), strict=True
        ):
            bounded = min(max(value, old - clip), old + clip) if clip else value
            losses.append(max((value - target) ** 2, (bounded - target) ** 2) / 2)
            clipped += int(abs(bounded - target) > abs(value - target))
        if weight and losses:
            rows.append((weight, losses))
    loss, sums = critic_loss(batch, torch.cat(values), config)
    assert_same_loss(loss, naive_aggregate(rows, aggregation), values)
    assert sums["clip_fraction"] == clipped


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize(
    ("seed", "algorithm", "computed"),
    [
        (0, {}, 5),
        (1, {"loss": "gspo"}, 5),
        (2, {"loss": "cispo", "importance_cap": 2}, 5),
        (3, {"kl_coef": 0.1, "kl_in": "reward"}, 5),
        (4, {"kl_coef": 0.1}, 6),
        (5, {"entropy_coef": 0.1}, 6),
        (6, MASKED_SEQUENCES, 5),
    ],
)
def test_splitting_and_skipping_rows_changes_nothing(seed, algorithm, computed, aggregation):
    config = configure(loss_aggregation=aggregation, **algorithm)
    batch, logprobs, entropy = random_case(config, seed, per_token=seed % 2)

    def loss(rows):
        outputs = (torch.cat([output[row] for row in rows]) for output in (logprobs, entropy))
        return actor_loss(batch.select(rows), *outputs, config)[0]

    rows = has_gradient(batch, config).nonzero().flatten().tolist()
    assert len(rows) == computed
    random.Random(seed).shuffle(rows)
    parts = loss(rows[:1]) + loss(rows[1:3]) + loss(rows[3:])
    assert_same_loss(parts, loss(range(len(batch))), logprobs + entropy)


def on_policy(batch, config):
    """Without old log-probs, a token's loss is minus its advantage."""
    logprobs = torch.full((int(batch.response_mask.values.sum()),), -1.0, requires_grad=True)
    loss, _ = actor_loss(batch, logprobs, torch.ones_like(logprobs), config)
    assert loss.dtype == torch.float32
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()


def test_the_mean_is_over_the_tokens_of_all_micro_batches():
    batch = make([[1], [1, 1, 1]], [1, 1], Config(), advantage=[-4, 0])
    assert [on_policy(batch.select([row]), Config()) for row in (0, 1)] == [(1, [1]), (0, [0, 0, 0])]


def test_masked_rows_leave_the_denominator():
    batch = make([[1] * 2, [1] * 6], [1, 0], Config(), advantage=[-1, -1])
    assert on_policy(batch, Config())[0] == 1


@pytest.mark.parametrize("loss", ["clipped", "gspo", "cispo"])
def test_every_row_masked(loss):
    config = configure(loss=loss, entropy_coef=1)
    batch = make([[1], [1]], [0, 0], config, advantage=[math.nan, 1])
    assert batch.loss_weight.tolist() == has_gradient(batch, config).tolist() == [0, 0]
    assert on_policy(batch, config) == (0, [0, 0])


def test_k1_pulls_towards_the_reference():
    config = configure(kl_coef=1, kl_estimator="k1")
    batch = make([[1, 1]], [1], config, advantage=[0], ref_logprobs=[[-3, -0.5]])
    assert on_policy(batch, config) == (0.75, [1, -0.25])


def test_logged_sums():
    config = configure(importance_cap=2)
    fields = {"advantage": [1], "old_logprobs": [[-2, -1, -1]], "logprobs": [[-9, math.nan, 0]]}
    _, sums = actor_loss(make([[1] * 3], [1], config, **fields), -torch.ones(3), torch.ones(3), config)
    expected = {
        "entropy": 3,
        "clip_fraction": 1,
        "approx_kl": math.e - 2,
        "importance_weight": 3 + 1 / math.e,
    }
    assert {name: value.item() for name, value in sums.items()} == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["clipped", "gspo", "cispo"])
def test_extreme_ratios_stay_finite(loss):
    config = configure(loss=loss, kl_coef=1, importance_cap=2)
    fields = {"old_logprobs": [[-500]], "ref_logprobs": [[500]], "logprobs": [[-900]]}
    value, gradient = on_policy(make([[1]], [1], config, advantage=[-1], **fields), config)
    assert math.isfinite(value + gradient[0])


def test_an_episodes_rows_share_one_ratio_wherever_they_are_computed():
    config = configure(**MASKED_SEQUENCES).updated({"rollout.agent": "mine:agent"})
    fields = {
        "episode": [0, 1, 0, 1],
        "old_logprobs": [[-1, math.nan, -1], [-1], [-1], [-1]],
        "logprobs": [[-2, math.nan, -2], [-1], [-0.5], [-4]],  # the mean log-ratios are 0.5 and 1.5
    }
    batch = make([[1, 0, 1], [1], [1], [1]], [1] * 4, config, votes=[True] * 4, **fields)
    objective = load_objective(config)
    assert "old_logprobs" in objective.required_fields(batch, 1) and objective.targets_read_tokens
    batch = objective.add_targets(batch).replace(advantage=[-1] * 4)
    losses = [on_policy(batch.select([row]), config)[0] for row in range(4)]
    assert losses == pytest.approx([2 * math.exp(0.5) / 5, 0, math.exp(0.5) / 5, 0])


@pytest.mark.parametrize("algorithm", [{"importance_floor": 2}, {"importance": "mask", "importance_cap": 1}])
def test_bounds_that_leave_no_room_are_refused(algorithm):
    with pytest.raises(ValueError, match=r"algorithm\.importance"):
        configure(**algorithm)


def own_loss(tmp_path, body, **algorithm):
    (tmp_path / "mine.py").write_text(f"def loss(tokens, config, scale=1): return {body}\n")
    return configure(loss=f"{tmp_path}/mine.py:loss", **algorithm)


def test_own_loss(tmp_path):
    config = own_loss(tmp_path, "-tokens.logprobs")
    batch = make([[1, 1], [1]], [1, 0], config, advantage=[0, 0])
    assert has_gradient(batch, config).tolist() == [True, False]
    assert on_policy(batch, config) == (1, [-0.5, -0.5, 0])


def test_own_loss_reads_the_engine_and_the_reference_takes_settings_and_logs(tmp_path):
    body = "tokens.log('engine', tokens.engine_logprobs) or scale * tokens.ref_logprobs * tokens.logprobs"
    config = own_loss(tmp_path, body, loss_kwargs={"scale": 3}, reference="some/model")
    assert load_objective(config).uses_reference
    fields = {"logprobs": [[-2, 0, math.nan]], "ref_logprobs": [[-2, 0, -4]]}
    batch = make([[1, 0, 1]], [1], config, advantage=[0], **fields)
    assert on_policy(batch, config) == (9, [-3, -6])
    assert actor_loss(batch, -torch.ones(2), torch.ones(2), config)[1]["engine"] == -3
    with pytest.raises(InputError, match="loss_kwargs: got an unexpected keyword argument 'size'"):
        check_plugins(config.updated({"algorithm.loss_kwargs": {"size": 3}}))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("1 / 0", "failed: ZeroDivisionError"),
        ("tokens.logprobs.mean()", r"one loss for each token, but returned the shape \[\] for 2"),
        ("None", "but returned None"),
        ("tokens.logprobs, 0.5", "one bool for each token"),
        ("tokens.advantages", "without a gradient"),
        ("tokens.logprobs.log()", "NaN or infinity"),
        ("tokens.ref_logprobs", "needs a reference model"),
        ("tokens.log('loss', tokens.logprobs)", "one of megarl's own metrics"),
        ("tokens.log('mean', tokens.logprobs.mean())", "one value for each token"),
    ],
)
def test_nonsense_from_an_own_loss_is_named(tmp_path, body, problem):
    config = own_loss(tmp_path, body)
    with pytest.raises(LossError, match=rf"algorithm\.loss: .*mine\.py:loss .*{problem}"):
        on_policy(make([[1, 1]], [1], config, advantage=[1]), config)


@pytest.mark.parametrize(
    ("filtering", "advantages", "denominator"),
    [(True, [0.577, -1.155, 0, 0.577], 20), (False, [0.866, -0.866, -0.866, 0.866], 44)],
)
def test_the_worked_example_of_the_concepts_page(filtering, advantages, denominator):
    config = Config(mask={"overlong_filtering": filtering})
    batch = Batch(
        group=[0] * 4,
        prompt_ids=[[1]] * 4,
        response_ids=[[2] * tokens for tokens in (6, 10, 24, 4)],
        reward=[1, 0, 0, 1],
        truncated=[False, False, True, False],
    )
    batch = add_advantages(apply_mask(batch, config), config)
    assert batch.advantage.tolist() == pytest.approx(advantages, abs=1e-3)
    logprobs = torch.full((44,), -1.0, requires_grad=True)
    loss, _ = actor_loss(batch.replace(loss_weight=loss_weights(batch, config)), logprobs, logprobs, config)
    loss.backward()
    assert logprobs.grad[:6].tolist() == pytest.approx([-advantages[0] / denominator] * 6, rel=1e-3)
