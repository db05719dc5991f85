"""Training the multi-token prediction (MTP) layer on real Megatron ranks, against transformers'."""

import copy
import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file

from megarl.models.hf_config import read_architecture
from megarl.planning.trainer_memory import trainer_memory
from megarl.training.hf_export import export_weights
from megarl.workers.trainer_worker import TrainerWorker
from tests.support import mtp_models, tiny_models
from tests.support.workers import layout_keys, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_parity import PLAIN_DESCENT, SMALL, TEMPERATURE, layouts_of

pytestmark = pytest.mark.workers

COEF = 0.5
QUICK = {
    "deepseek_v3": "tp=2 cp=2 recompute=attention",
    "glm4_moe": "pp=2 vpp=2 dp=2 ep=2",
    "qwen3_5": "tp=2 pp=2",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, mtp_models.save_model(folder, kind)

    return make


@functools.cache
def expected_gradient(reference, batch):
    """The mean loss over the tokens that train, and the gradient, in which all unmasked tokens count."""
    reference = copy.deepcopy(reference)
    weighted, denominator, trained = 0.0, 0.0, []
    for row, (prompt, response, mask) in enumerate(tiny_models.rows(batch)):
        denominator += batch.sample_mask[row] * mask.sum()
        if batch.sample_mask[row] > 0 and batch.advantage[row] != 0:
            trained.append(reference.token_losses(prompt, response, TEMPERATURE)[mask])
            weighted = weighted + batch.sample_mask[row] * trained[-1].sum()
    (COEF * weighted / denominator).backward()
    tiny_models.policy_loss(reference.model, batch, TEMPERATURE).backward()
    for module in (reference.model, reference.layer):
        for parameter in module.parameters():
            parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for bias in tiny_models.frozen_tensors(module).values():
            bias.zero_()
    return (
        torch.cat(trained).mean().item(),
        tiny_models.stored_tensors(reference.model),
        reference.stored_tensors(),
    )


def matrix():
    for kind in mtp_models.KINDS + mtp_models.KINDS_WITHOUT_DRAFTS:
        for layout in layouts_of(kind):
            yield pytest.param(kind, layout, marks=() if QUICK.get(kind) == layout else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "layout"), list(matrix()))
def test_the_loss_and_gradient_equal_transformers(ranks, model, batch, kind, layout):
    folder, reference = model(kind)
    loss, of_policy, of_layer = expected_gradient(reference, batch)
    settings = layout_keys(f"{layout} {PLAIN_DESCENT} mtp_coef={COEF}")
    actor = ranks.start(folder, f"rollout.temperature={TEMPERATURE}", *settings)
    before = weights_of(actor)
    published = tiny_models.stored_tensors(reference.model) | reference.stored_tensors()
    torch.testing.assert_close(before, published, atol=0, rtol=0)

    metrics = actor.update(batch, 1).metrics
    norm = torch.cat([tensor.flatten() for tensor in of_policy.values()]).double().norm().item()
    assert metrics["actor/mtp_loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
    ours = {name: before[name] - after for name, after in weights_of(actor).items()}
    torch.testing.assert_close(ours, of_policy | of_layer, atol=1e-5, rtol=1e-4)

    stages = trainer_memory(actor.config, "actor", read_architecture(folder), len(actor.workers))
    held = actor.workers.call_one(len(actor.workers) - 1, "local_parameters")
    if actor.role_config.vpp == 1:  # otherwise the chunks' names collide
        assert sum(array.size for array in held.values()) == stages[-1].parameters


def changes(actor, batch, steps=1):
    before = weights_of(actor)
    metrics = [actor.update(batch, step).metrics for step in range(1, steps + 1)]
    return {name: after - before[name] for name, after in weights_of(actor).items()}, metrics[-1]


def test_the_policy_steps_as_it_does_without_the_layer_and_each_is_clipped_alone(ranks, model, batch):
    folder, reference = model("glm4_moe")
    settings = layout_keys(f"pp=2 {SMALL} {PLAIN_DESCENT} max_grad_norm=0.25")
    plain, plain_metrics = changes(ranks.start(folder, *settings), batch)
    assert plain_metrics["actor/grad_norm"] > 0.5

    # The second makes the layer's gradient overflow.
    for coef, layer_norm in ((100, 0.25), (1e38, 0)):
        ours, metrics = changes(ranks.start(folder, *settings, f"actor.mtp_coef={coef}"), batch)
        of_layer = torch.cat([ours.pop(name).flatten() for name in reference.stored_tensors()])
        torch.testing.assert_close(ours, plain, atol=1e-7, rtol=0)
        assert of_layer.norm().item() == pytest.approx(layer_norm, abs=1e-4)
        assert metrics.pop("actor/mtp_loss") > 0 and metrics == pytest.approx(plain_metrics, abs=1e-6)


def test_masked_rows_teach_it_nothing_even_if_the_ranks_compute_them(ranks, model, batch):
    folder, _ = model("glm4_moe")
    trains = batch.sample_mask > 0
    weighted = batch.replace(loss_weight=trains.double() / 50)
    ids = batch.response_ids
    scrambled = ids.values.where(ids.spread(trains), 3 + ids.values * 7 % 50)
    assert not torch.equal(scrambled, ids.values)
    results = []
    for rows in (weighted, weighted.replace(response_ids=ids.like(scrambled))):
        actor = ranks.start(folder, *layout_keys(f"{PLAIN_DESCENT} mtp_coef=1"))
        actor.run(TrainerWorker.update, rows, batch.response_mask.sum() > 0, 1e7)
        results.append(weights_of(actor))
    torch.testing.assert_close(*results, atol=1e-6, rtol=0)


def test_engines_that_do_not_draft_are_not_sent_the_layer(ranks, model):
    folder, reference = model("glm4_moe")
    actor = ranks.start(folder, "actor.mtp_coef=0.1")
    actor.workers.call("snapshot_weights")
    ((sent, checksums),) = actor.workers.call("changes_and_checksums")
    assert sent.keys() == checksums.keys() == tiny_models.stored_tensors(reference.model).keys()


def exported(folder, checkpoint, out, config):
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    export_weights(checkpoint, out, 2**16, config.model, config.actor)
    return {name: t for file in out.glob("*.safetensors") for name, t in load_file(file).items()}


@pytest.mark.parametrize(
    "kind",
    ["glm4_moe", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("glm_moe_dsa", "qwen3_5_moe"))],
)
def test_the_layer_can_join_at_a_resume_and_is_then_saved_and_exported(ranks, model, batch, tmp_path, kind):
    folder, reference = model(kind)
    original = reference.stored_tensors()
    # If the engines draft with it, the actor holds it without training it.
    speculation = "mtp" if kind in mtp_models.KINDS else "none"
    frozen = ranks.start(folder, f"rollout.speculation={speculation}", *layout_keys("lr=0.01 mtp_coef=0"))
    assert "actor/mtp_loss" not in frozen.update(batch, 1).metrics
    save(frozen, tmp_path / "before")
    first = original | weights_of(frozen)
    assert all(torch.equal(first[name], tensor) for name, tensor in original.items())
    files = exported(folder, tmp_path / "before", tmp_path / "untrained", frozen.config)
    assert all(torch.equal(files[name], tensor) for name, tensor in first.items())

    actor = ranks.start(folder, *layout_keys("lr=0.01 mtp_coef=0.1 pp=2 dp=2 ep=2"))
    actor.workers.call("load", tmp_path / "before")
    torch.testing.assert_close(weights_of(actor), first, atol=0, rtol=0)
    actor.update(batch, 2)
    save(actor, tmp_path / "after")
    second = weights_of(actor)
    assert all(
        any(part in name for part in ("correction_bias", ".experts.", ".indexer."))
        or not torch.equal(second[name], tensor)
        for name, tensor in original.items()
    )
    unbroken, _ = changes(actor, batch)

    resumed = ranks.start(folder, *layout_keys("lr=0.01 mtp_coef=0.1 tp=2"))
    resumed.workers.call("load", tmp_path / "after")
    torch.testing.assert_close(changes(resumed, batch)[0], unbroken, atol=2e-4, rtol=0)

    files = exported(folder, tmp_path / "after", tmp_path / "trained", actor.config)
    assert files.keys() - {n for n in files if "visual" in n} == second.keys() | reference.copies().keys()
    assert all(torch.equal(files[name], tensor) for name, tensor in second.items())
    for name, source in zip(
        reference.copies(), ("model.embed_tokens.weight", "lm_head.weight"), strict=False
    ):
        assert torch.equal(files[name], second[source])
