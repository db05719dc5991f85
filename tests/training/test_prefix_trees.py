"""Branching episodes on real Megatron ranks, against transformers on one row at a time."""

import random

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import remote_fields
from megarl.cluster.object_store import store_batch
from megarl.config import Config
from megarl.controller.trainer_group import StreamedUpdate
from tests.support import tiny_models
from tests.support.branching import branching_batch, distinct_prefixes, sequences
from tests.support.workers import layout_keys, weights_of
from tests.training.test_gpu_branches import UNFUSED, _gpu_ranks, gpu_ranks, kernels_called  # noqa: F401
from tests.training.test_parity import PLAIN_DESCENT, check_gradient

pytestmark = pytest.mark.workers

SEVERAL = "max_tokens_per_microbatch=40"


@pytest.fixture(scope="module")
def trees():
    return add_advantages(apply_mask(branching_batch(0), Config()), Config())


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", ""),
        ("llama", f"tp=2 pp=2 vpp=2 {SEVERAL}"),
        ("llama", "tp=2 cp=2 recompute=attention"),
        ("llama", "tp=2 sequence_parallel=false dp=2"),
        ("llama", f"pp=2 cp=2 recompute=full {SEVERAL}"),
        ("qwen3_moe", f"tp=2 dp=2 ep=2 {SEVERAL}"),
        ("qwen3_5", "cp=2"),
    ],
)
def test_the_gradient_is_that_of_the_rows_one_by_one(ranks, model_folder, trees, kind, layout):
    check_gradient(ranks, model_folder(kind), trees, layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", f"tp=2 pp=2 {SEVERAL}"), ("qwen3_moe", f"tp=2 cp=2 ep=2 {UNFUSED}")]
)
def test_transformer_engine_gives_that_gradient(gpu_ranks, model_folder, trees, kind, layout):  # noqa: F811
    """Transformer Engine's compiled kernels are replaced by torch."""
    check_gradient(gpu_ranks, model_folder(kind), trees, layout)
    assert "generic_gemm" in kernels_called(gpu_ranks)


def test_each_token_is_computed_once_and_the_controller_fetches_none(ranks, model_folder, trees, monkeypatch):
    config = f"algorithm={{estimator: {__name__}:raw_reward, loss_aggregation: sequence_mean}}"
    actor, away = ranks.start(model_folder("llama"), config), store_batch(trees)
    monkeypatch.delattr(remote_fields, "fetch")
    actor.update(add_advantages(apply_mask(away, actor.config), actor.config), 1)
    fed = [row[:-1] for row in sequences(trees)]
    assert actor.stats.metrics["actor/tokens_computed"] == distinct_prefixes(fed) < sum(map(len, fed)) / 1.5


def raw_reward(batch, config):
    return batch.reward


def test_a_streamed_update_of_episodes_has_the_gradient_of_their_mean(ranks, model_folder, trees):
    model = tiny_models.load_model(model_folder("llama"))
    before, episodes = tiny_models.stored_tensors(model), (trees.group * 9 + trees.episode)
    losses = [
        tiny_models.policy_loss(model, trees.select(episodes == episode)) for episode in episodes.unique()
    ]
    (sum(losses) / len(losses)).backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad

    settings = ["algorithm.loss_aggregation=sequence_mean", *layout_keys(f"dp=2 {SEVERAL} {PLAIN_DESCENT}")]
    actor = ranks.start(model_folder("llama"), *settings)
    stream = StreamedUpdate(actor, 1)
    for group in (1, 0):
        stream.add(store_batch(trees.select(trees.group == group)), is_last=group == 0)
    ours = {name: before[name] - after for name, after in weights_of(actor).items()}
    torch.testing.assert_close(ours, tiny_models.stored_tensors(model), atol=1e-5, rtol=1e-4)


def test_a_critics_values_are_those_without_sharing(ranks, model_folder, trees):
    results = []
    for layout in ("share_prompts=false", "tp=2 cp=2"):
        settings = ["algorithm.estimator=gae", *layout_keys(layout, "critic")]
        critic = ranks.start(model_folder("llama"), *settings, role="critic")
        critic.workers.call(
            "set_value_head", torch.linspace(-1, 1, tiny_models.SHAPE["hidden_size"]).tolist()
        )
        values, at_end = critic.values(trees, trees.votes)
        results.append(torch.cat([values.values[trees.response_mask.values], at_end]))
    assert results[0].std() > 0.1
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_replayed_experts_are_each_rows_own_where_rows_disagree(ranks, model_folder, trees):
    """Routes follow from a token's past, as an engine's cache leaves them, but for a few."""
    rng = random.Random(0)

    def routes(past):
        chance = rng if rng.random() < 0.05 else random.Random(str(past))
        return [expert for _ in range(4) for expert in chance.sample(range(4), 2)]

    experts = [[e for end in range(len(row)) for e in routes(row[: end + 1])] for row in sequences(trees)]
    batch, results = store_batch(trees.replace(routed_experts=experts)), []
    for layout in ("share_prompts=false", "tp=2 cp=2 ep=2"):
        settings = layout_keys(f"{layout} replay_experts=true {PLAIN_DESCENT}")
        actor = ranks.start(model_folder("qwen3_moe"), *settings)
        actor.update(batch, 1)
        results.append((weights_of(actor), actor.stats.metrics["actor/tokens_computed"]))
    (expected, all_tokens), (ours, tokens) = results
    assert tokens < 0.9 * all_tokens
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)
