"""Training on images, on real Megatron ranks, against transformers."""

import functools

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.models.hf_config import parse_architecture
from tests.support import tiny_models, vision_models
from tests.support.workers import layout_keys, weights_of
from tests.training.test_parity import DENSE_LAYOUTS, EXPERT_LAYOUTS, PLAIN_DESCENT, SMALL

pytestmark = pytest.mark.workers

TRAIN_VISION = "model.train_vision=true"
TOWER = ("model.visual.", "model.vision_model.", "model.connector.")
QUICK = {
    "smolvlm": ["", "tp=2 sequence_parallel=false", f"pp=2 cp=2 recompute=full {SMALL}"],
    "qwen3_5": ["tp=2 pp=2"],
    "qwen3_5_moe": [f"dp=2 ep=2 {SMALL}"],
    "qwen3_vl": [
        "tp=2 cp=2 recompute=attention",
        "tp=2 dp=2 recompute=selective overlap_param_gather=true",
        f"dp=2 pp=2 vpp=2 overlap_grad_reduce=true optimizer_offload=true {SMALL}",
    ],
    "qwen3_vl_moe": [f"pp=2 dp=2 ep=2 recompute=full {SMALL}"],
}


def matrix():
    for kind in vision_models.KINDS:
        model = parse_architecture(vision_models.stated_config(kind), kind)
        for layout in DENSE_LAYOUTS + (EXPERT_LAYOUTS if model.experts else []):
            is_refused = any(f"{key}=2" in layout.split() for key in model.limits)
            is_refused |= bool(model.experts and "sequence_parallel=false" in layout)
            is_refused |= bool(model.vision.deepstack and "first_stage_layers=1" in layout)
            if not is_refused:
                yield pytest.param(kind, layout, marks=() if layout in QUICK[kind] else pytest.mark.slow)


@functools.cache
def batch_of(folder):
    (folder / "rollouts").mkdir()
    path = vision_models.write_rollouts(folder, folder / "rollouts" / "rows.jsonl")
    config = load_config(None, [])
    return add_advantages(apply_mask(next(read_rollouts(path)).batch, config), config)


def every_row(batch):
    return torch.ones(len(batch), dtype=torch.bool)


def sampled_logprobs(model, batch):
    rows = zip(tiny_models.rows(batch), batch.images, batch.image_spans, strict=True)
    return [vision_models.logprobs(model, p, r, images, spans)[mask] for (p, r, mask), images, spans in rows]


def assert_logprobs(ours, model, batch):
    with torch.no_grad():
        expected = torch.cat(sampled_logprobs(model, batch))
    torch.testing.assert_close(ours.values[batch.response_mask.values], expected, atol=3e-5, rtol=0)


def policy_loss(model, batch):
    sums = torch.stack([(row - row.detach()).exp().sum() for row in sampled_logprobs(model, batch)])
    return (
        -(batch.sample_mask * batch.advantage * sums).sum()
        / (batch.sample_mask * batch.response_mask.sum()).sum()
    )


@functools.cache
def expected_gradient(folder, batch):
    model = vision_models.load_model(folder)
    before = vision_models.stored_tensors(model)
    logprobs = torch.cat(sampled_logprobs(model, batch)).detach()
    policy_loss(model, batch).backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return logprobs, before, vision_models.stored_tensors(model)


def check_gradient(ranks, folder, batch, layout, *, train_vision=True):
    logprobs, before, gradient = expected_gradient(folder, batch)
    if not train_vision:
        gradient = {name: tensor * (not name.startswith(TOWER)) for name, tensor in gradient.items()}
    actor = ranks.start(
        folder, f"model.train_vision={train_vision}", *layout_keys(f"{layout} {PLAIN_DESCENT}")
    )
    torch.testing.assert_close(weights_of(actor), before, atol=0, rtol=0)
    ours = actor.logprobs(batch, every_row(batch)).values[batch.response_mask.values]
    torch.testing.assert_close(ours, logprobs, atol=3e-5, rtol=0)

    norm = torch.cat([tensor.flatten() for tensor in gradient.values()]).double().norm().item()
    assert actor.update(batch, 1).metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
    ours = {name: before[name] - after for name, after in weights_of(actor).items()}
    torch.testing.assert_close(ours, gradient, atol=1e-5, rtol=1e-4)
    return actor


@pytest.mark.parametrize(("kind", "layout"), list(matrix()))
def test_logprobs_and_gradient_equal_transformers(ranks, vision_folder, kind, layout):
    # Deepstack needs two layers in the first chunk.
    folder = (
        vision_folder(kind, num_hidden_layers=8)
        if "vl_" in f"{kind}_" and "vpp" in layout
        else vision_folder(kind)
    )
    batch = batch_of(folder)
    _, _, gradient = expected_gradient(folder, batch)
    assert (
        min(gradient[name].abs().max() for name in gradient if name.startswith(TOWER) and "weight" in name)
        > 1e-4
    )
    check_gradient(ranks, folder, batch, layout)


@pytest.mark.parametrize(
    ("kind", "layout"), [("smolvlm", ""), ("qwen3_vl", f"tp=2 pp=2 recompute=full {SMALL}")]
)
def test_a_frozen_tower_stays_as_it_is(ranks, vision_folder, kind, layout):
    folder = vision_folder(kind)
    check_gradient(ranks, folder, batch_of(folder), layout, train_vision=False)
