"""Training on images, on real Megatron ranks, against transformers."""

import functools
import json
import shutil

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch.rollout_files import read_rollouts
from megarl.checks.doctor import vision_check
from megarl.config import load_config
from megarl.controller.trainer_group import TrainerGroup
from megarl.errors import InputError
from megarl.models.adapters import Lora
from megarl.models.hf_config import parse_architecture, read_architecture
from megarl.runs.export import export_checkpoint
from megarl.training.hf_export import export_adapter, export_weights
from tests.support import tiny_models, vision_models
from tests.support.workers import layout_keys, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_gpu_branches import _gpu_ranks, gpu_ranks  # noqa: F401
from tests.training.test_parity import DENSE_LAYOUTS, EXPERT_LAYOUTS, PLAIN_DESCENT, SMALL
from tests.training.test_trainer import HEAD, everything

pytestmark = pytest.mark.workers

TRAIN_VISION = "model.train_vision=true"
TOWER = ("model.visual.", "model.vision_model.", "model.connector.")
# These run in CI. They have two ranks, since each further one takes seconds to import transformers' models.
QUICK = {
    "smolvlm": ["tp=2 sequence_parallel=false"],
    "qwen3_5": [],
    "qwen3_5_moe": ["cp=2 ep=2"],
    "qwen3_vl": ["tp=2 recompute=full", f"pp=2 vpp=2 {SMALL}"],
    "qwen3_vl_moe": [f"dp=2 ep=2 {SMALL}"],
}


def matrix():
    for kind in vision_models.KINDS:
        model = parse_architecture(vision_models.stated_config(kind), kind)
        for layout in dict.fromkeys(QUICK[kind] + DENSE_LAYOUTS + (EXPERT_LAYOUTS if model.experts else [])):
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
    ours = actor.logprobs(batch, everything(batch)).values[batch.response_mask.values]
    torch.testing.assert_close(ours, logprobs, atol=3e-5, rtol=0)

    norm = torch.cat([tensor.flatten() for tensor in gradient.values()]).double().norm().item()
    assert actor.update(batch, 1).metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
    ours = {name: before[name] - after for name, after in weights_of(actor).items()}
    torch.testing.assert_close(ours, gradient, atol=1e-5, rtol=1e-4)
    return actor


@pytest.mark.parametrize(("kind", "layout"), list(matrix()))
def test_logprobs_and_gradient_equal_transformers(ranks, vision_folder, kind, layout):
    is_deep = kind.startswith("qwen3_vl") and "vpp" in layout  # deepstack needs two layers in the first chunk
    folder = vision_folder(kind, num_hidden_layers=8) if is_deep else vision_folder(kind)
    batch = batch_of(folder)
    _, _, gradient = expected_gradient(folder, batch)
    assert (
        min(gradient[name].abs().max() for name in gradient if name.startswith(TOWER) and "weight" in name)
        > 1e-4
    )
    check_gradient(ranks, folder, batch, layout)


@pytest.mark.parametrize(("kind", "layout"), [("smolvlm", ""), ("qwen3_vl", f"pp=2 recompute=full {SMALL}")])
def test_a_frozen_tower_stays_as_it_is(ranks, vision_folder, kind, layout):
    folder = vision_folder(kind)
    check_gradient(ranks, folder, batch_of(folder), layout, train_vision=False)


@pytest.mark.slow
def test_transformer_engines_layers_take_images_too(gpu_ranks, vision_folder):  # noqa: F811
    folder = vision_folder("qwen3_vl")
    check_gradient(gpu_ranks, folder, batch_of(folder), "tp=2 recompute=layers")


def test_ranks_and_steps_without_an_image_keep_in_step_while_the_tower_trains(ranks, vision_folder):
    folder = vision_folder("qwen3_vl")
    layout = f"dp=2 overlap_param_gather=true megatron.bucket_size=2000 {SMALL} {PLAIN_DESCENT} lr=1e5"
    actor, model = ranks.start(folder, TRAIN_VISION, *layout_keys(layout)), vision_models.load_model(folder)
    for step, rows in enumerate([[0, 4], [4, 5], [6], [0, 4, 5, 8]], 1):
        batch = batch_of(folder).select(rows)
        actor.update(batch, step)
        policy_loss(model, batch).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        model.zero_grad()
    torch.testing.assert_close(weights_of(actor), vision_models.stored_tensors(model), atol=2e-6, rtol=0)


@pytest.mark.parametrize(("train_vision", "times"), [(False, 1), (True, 3)])
def test_an_image_goes_through_the_tower_once_and_a_masked_groups_never(
    ranks, vision_folder, train_vision, times
):
    folder = vision_folder("qwen3_vl")
    batch = batch_of(folder)
    actor = ranks.start(folder, f"model.train_vision={train_vision}", "actor.share_prompts=false")
    actor.workers.call("watch_tower")
    for _ in range(2):
        actor.logprobs(batch, batch.sample_mask > 0)
    actor.update(batch, 1)
    # The images wide, twin, tall and flat, in patches.
    assert actor.workers.call_one(0, "grids_encoded") == sorted([[4, 6], [4, 6], [10, 4], [2, 8]] * times)


@pytest.mark.parametrize("train_vision", [False, True])
def test_the_reference_keeps_the_initial_tower(ranks, vision_folder, train_vision):
    folder = vision_folder("qwen3_vl")
    batch, initial = batch_of(folder), vision_models.load_model(folder)
    actor = ranks.start(
        folder, f"model.train_vision={train_vision}", "algorithm.kl_coef=0.1", "actor.lr=1e-2"
    )
    actor.update(batch.replace(ref_logprobs=actor.logprobs(batch, everything(batch))), 1)
    actor.workers.call("offload", weights=True)
    actor.workers.call("wake")
    assert_logprobs(actor.logprobs(batch, everything(batch), reference=True), initial, batch)


def test_a_teacher_uses_its_own_tower_and_one_without_is_refused(ranks, vision_folder, model_folder):
    folder = vision_folder("qwen3_vl")
    batch = batch_of(folder)

    def start(teacher):
        settings = [f"algorithm={{objective: distill, teacher: {teacher}}}", "teacher.tp=2", TRAIN_VISION]
        actor = ranks.start(folder, *settings, "actor.tp=2")
        actor.workers.call("reset")
        group = TrainerGroup(actor.config, "teacher", actor.workers)
        group.start([teacher] * 2)
        return group

    teacher = vision_folder("qwen3_vl_moe", seed=1)
    assert_logprobs(
        start(teacher).logprobs(batch, everything(batch)), vision_models.load_model(teacher), batch
    )
    with pytest.raises(InputError, match="the rows have images, but the teacher's model takes none"):
        start(model_folder("llama")).logprobs(batch, everything(batch))


def test_a_critics_values_and_gradient_equal_transformers(ranks, vision_folder):
    folder = vision_folder("qwen3_vl")
    batch, model = batch_of(folder), vision_models.load_model(folder)
    layout = layout_keys(f"tp=2 {PLAIN_DESCENT}", "critic")
    critic = ranks.start(folder, TRAIN_VISION, "algorithm.estimator=gae", *layout, role="critic")
    critic.workers.call("set_value_head", HEAD.tolist())
    expected, ends = [], []
    for (p, r, mask), images, spans in zip(
        tiny_models.rows(batch), batch.images, batch.image_spans, strict=True
    ):
        states = (
            vision_models.hidden_states(model, p + r, images, spans or [(0, len(p))])[len(p) - 1 :] @ HEAD
        )
        expected.append(states[:-1][mask])
        ends.append(states[-1])
    values, next_value = critic.values(batch, everything(batch))
    close = {"atol": 5e-5, "rtol": 1e-4}
    torch.testing.assert_close(values.values[batch.response_mask.values], torch.cat(expected), **close)
    torch.testing.assert_close(next_value, torch.stack(ends), **close)

    errors = torch.stack([(row - 1).square().sum() / 2 for row in expected])
    ((batch.sample_mask * errors).sum() / (batch.sample_mask * batch.response_mask.sum()).sum()).backward()
    returns = values.like(torch.ones(len(values.values)))
    critic.update(batch.replace(values=values, returns=returns), 1)
    after = critic.workers.call_one(0, "local_parameters")
    for name, parameter in model.model.visual.named_parameters():
        step = parameter.detach() - torch.tensor(after[f"embedding.tower.visual.{name}"])
        torch.testing.assert_close(step, parameter.grad, **close)


@pytest.mark.slow
def test_the_doctors_check_passes(tmp_path):
    assert "gradient norm error" in vision_check.images(load_config(None, []), tmp_path)


def without_weights(folder, out):
    return shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors", "rollouts"))


@pytest.mark.parametrize(
    ("kind", "saved_as", "resumed_as"),
    [
        ("qwen3_vl_moe", "dp=2 ep=2", "tp=2"),
        pytest.param("smolvlm", "tp=2 cp=2", "pp=2 vpp=2 dp=2", marks=pytest.mark.slow),
        pytest.param("qwen3_5", "dp=3", "tp=2 pp=2", marks=pytest.mark.slow),
    ],
)
def test_a_trained_tower_resumes_in_another_layout_and_exports(
    ranks, vision_folder, tmp_path, kind, saved_as, resumed_as
):
    folder, adam = vision_folder(kind), "lr=2e-3 megatron.adam_eps=1e-4"
    batch = batch_of(folder)
    actor = ranks.start(folder, TRAIN_VISION, *layout_keys(f"{saved_as} {adam}"))
    actor.update(batch, 1)
    saved = weights_of(actor)
    save(actor, tmp_path / "actor", while_writing=lambda: actor.update(batch, 2))
    unbroken = weights_of(actor)

    actor = ranks.start(vision_folder(kind, seed=1), TRAIN_VISION, *layout_keys(f"{resumed_as} {adam}"))
    actor.workers.call("load", tmp_path / "actor")
    torch.testing.assert_close(weights_of(actor), saved, atol=0, rtol=0)
    actor.update(batch, 2)
    torch.testing.assert_close(weights_of(actor), unbroken, atol=2e-5, rtol=0)

    out = without_weights(folder, tmp_path / "out")
    export_weights(tmp_path / "actor", out, 40_000, actor.config.model)
    torch.testing.assert_close(
        vision_models.stored_tensors(vision_models.load_model(out)), saved, atol=0, rtol=0
    )


def test_a_checkpoint_from_text_resumes_with_a_frozen_tower_and_exports_the_processor(
    ranks, vision_folder, tmp_path
):
    folder = vision_folder("qwen3_5")
    batch = batch_of(folder)
    actor = ranks.start(folder, "model.processor=null", "actor.lr=1e-2")
    actor.update(batch.select([4, 5]), 1)
    save(actor, tmp_path / "actor")
    actor = ranks.start(folder, "model.processor.max_pixels=512")
    actor.workers.call("load", tmp_path / "actor")

    without_weights(folder, tmp_path / "huggingface")
    state = {"format_version": 3, "config": {"model": actor.config.model.model_dump(), "actor": {}}}
    (tmp_path / "state.json").write_text(json.dumps(state))
    export_checkpoint(tmp_path, tmp_path / "out", 2**30, adapter=False, base=None)
    exported = vision_models.load_model(tmp_path / "out")
    assert_logprobs(actor.logprobs(batch, everything(batch)), exported, batch)
    assert exported.processor.image_processor.size.longest_edge == 512


@pytest.mark.parametrize("train_vision", [False, True])
def test_a_delta_has_the_tower_only_if_it_trains(ranks, vision_folder, train_vision):
    settings = ["model.dtype=bfloat16", f"model.train_vision={train_vision}", "actor={tp: 2, lr: 1e-3}"]
    folder = vision_folder("qwen3_vl_moe")
    batch, actor = batch_of(folder), ranks.start(folder, *settings)
    ours = actor.logprobs(batch, everything(batch)).values[batch.response_mask.values]
    assert 1e-4 < (ours - expected_gradient(folder, batch)[0]).abs().mean() < 0.05
    actor.workers.call("snapshot_weights")
    old = weights_of(actor)
    actor.update(batch, 1)
    new, [(changes, checksums), _] = weights_of(actor), actor.workers.call("changes_and_checksums")
    assert any(name.startswith(TOWER) for name in changes) == train_vision
    for name, (values, _) in changes.items():
        old[name] = old[name].where(torch.tensor(values).isnan(), torch.tensor(values))
        assert checksums[name][0] == new[name].count_nonzero()
    torch.testing.assert_close(old, new, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("smolvlm", "tp=2 recompute=full"),
        pytest.param("qwen3_vl", "tp=2 pp=2 recompute=full", marks=pytest.mark.slow),
        pytest.param("qwen3_vl_moe", "cp=2 ep=2", marks=pytest.mark.slow),
    ],
)
def test_lora_leaves_the_tower_alone_and_equals_peft(ranks, vision_folder, tmp_path, kind, layout):
    import peft

    folder = vision_folder(kind)
    batch, actor = batch_of(folder), ranks.start(folder, *layout_keys(f"lora_rank=4 lora_alpha=6 {layout}"))
    actor.workers.call("randomize_adapters", 0)
    save(actor, tmp_path / "actor")
    adapter = without_weights(folder, tmp_path / "adapter")
    export_adapter(
        tmp_path / "actor", adapter, Lora.of(actor.role_config, read_architecture(folder)), actor.config.model
    )
    model = vision_models.load_model(folder)
    assert_logprobs(actor.logprobs(batch, everything(batch), reference=True), model, batch)
    peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)  # which changes `model`
    factors = {name: factor for name, factor in model.named_parameters() if "lora_" in name}
    assert factors and not any(name.startswith(TOWER) for name in factors)
    assert_logprobs(actor.logprobs(batch, everything(batch)), model, batch)

    merged = without_weights(folder, tmp_path / "merged")
    export_weights(tmp_path / "actor", merged, 2**30, actor.config.model, actor.role_config)
    assert_logprobs(actor.logprobs(batch, everything(batch)), vision_models.load_model(merged), batch)

    policy_loss(model, batch).backward()
    norm = torch.nn.utils.get_total_norm([factor.grad * (factor != 0) for factor in factors.values()]).item()
    assert actor.update(batch, 1).metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
