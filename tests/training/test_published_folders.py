"""Real ranks on folders as they are published, and on what the config adds to a folder."""

import functools
import json
import math
import shutil

import pytest
import torch

from megarl.errors import InputError
from megarl.training.hf_export import export_weights
from tests.support import tiny_models
from tests.support.model_files import edit_json, pack_in_int4, quantise_folder, read_tensors, write_shards
from tests.support.workers import ROOT, layout_keys, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_parity import SMALL, TEMPERATURE, expected_gradient
from tests.training.test_trainer import everything

pytestmark = pytest.mark.workers


def exported(actor, folder, tmp_path):
    save(actor, tmp_path / "actor")
    out = shutil.copytree(folder, tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors*"))
    export_weights(tmp_path / "actor", out, 100_000, actor.config.model)
    return out


def assert_same_logprobs(actor, folder, batch):
    ours = actor.logprobs(batch, everything(batch)).values[batch.response_mask.values]
    torch.testing.assert_close(ours, expected_gradient(folder, batch, 0.0)[0], atol=2e-5, rtol=0)


def test_a_kimi_folder_in_fp8_trains_dequantised_and_its_export_keeps_the_mtp_layer(
    ranks, model_folder, batch, tmp_path
):
    folder = shutil.copytree(model_folder("deepseek_v3"), tmp_path / "model")
    own = read_tensors(folder)
    extra = {name.replace(".3.", ".4.", 1): -tensor for name, tensor in own.items() if ".layers.3." in name}
    extra["model.layers.4.eh_proj.weight"] = torch.ones(32, 64)
    widened = quantise_folder(folder, own | extra, tile=[20, 12])
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})

    actor = ranks.start(folder, *layout_keys("tp=2 pp=2 etp=2 lr=1e-2"))
    torch.testing.assert_close(weights_of(actor), {name: widened[name] for name in own}, atol=0, rtol=0)
    actor.update(batch, 1)
    trained, out = weights_of(actor), exported(actor, folder, tmp_path)
    torch.testing.assert_close(read_tensors(out), widened | trained, atol=0, rtol=0)

    # Transformers knows to pass over that layer only where it is the 62nd.
    write_shards(out, trained)
    torch.testing.assert_close(
        tiny_models.stored_tensors(tiny_models.load_model(out)), trained, atol=0, rtol=0
    )

    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    shutil.copyfile(folder / "config.json", out / "config.json")
    with pytest.raises(InputError, match=r"cannot be read.* The export copies model\.layers\.4\.\*"):
        export_weights(tmp_path / "actor", out, 100_000, actor.config.model)


@pytest.mark.parametrize(
    ("kind", "quantise"),
    [
        # Also a matrix of the tower, which the export must unpack as it copies it.
        ("kimi_k25", functools.partial(pack_in_int4, pattern=r"\.experts\.|mm_projector\.proj\.0\.weight")),
        pytest.param("minimax_m2", functools.partial(quantise_folder, tile=[20, 12]), marks=pytest.mark.slow),
    ],
)
def test_a_quantised_folder_trains_dequantised_and_transformers_loads_its_export(
    ranks, model_folder, batch, tmp_path, kind, quantise
):
    folder = shutil.copytree(model_folder(kind), tmp_path / "model")
    widened = quantise(folder, read_tensors(folder))
    actor = ranks.start(folder, *layout_keys("tp=2 etp=2 lr=1e-2"))
    loaded = weights_of(actor)
    torch.testing.assert_close(loaded, {name: widened[name] for name in loaded}, atol=0, rtol=0)
    actor.update(batch, 1)
    trained, out = weights_of(actor), exported(actor, folder, tmp_path)
    torch.testing.assert_close(read_tensors(out), widened | trained, atol=0, rtol=0)
    assert "quantization_config" not in (out / "config.json").read_text()
    torch.testing.assert_close(
        tiny_models.stored_tensors(tiny_models.load_model(out)), trained, atol=0, rtol=0
    )


def test_a_yarn_override_trains_and_is_in_the_export(ranks, model_folder, batch, tmp_path):
    folder = shutil.copytree(model_folder("qwen3_yarn"), tmp_path / "model")
    edit_json(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    yarn = {name: value for name, value in tiny_models.YARN.items() if name != "rope_theta"}
    settings = [f"model.overrides.rope_scaling={json.dumps(yarn)}", f"rollout.temperature={TEMPERATURE}"]
    actor = ranks.start(folder, *settings)
    assert_same_logprobs(actor, model_folder("qwen3_yarn"), batch)
    assert_same_logprobs(actor, exported(actor, folder, tmp_path), batch)


@pytest.mark.slow
def test_gemma_4_weights_the_replayed_experts_with_its_own_router(ranks, model_folder, batch):
    def choose_the_replayed(router, _inputs, outputs):
        chosen = torch.tensor([0, 3]).expand(len(outputs[0]), -1)
        weights = outputs[0].gather(1, chosen)
        return outputs[0], weights / weights.sum(1, keepdim=True) * router.per_expert_scale[chosen], chosen

    folder = model_folder("gemma4_moe")
    model = tiny_models.load_model(folder)
    for layer in model.get_decoder().layers:
        layer.router.register_forward_hook(choose_the_replayed)
    tiny_models.policy_loss(model, batch).backward()

    lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
    batch = batch.replace(routed_experts=[[0, 3] * 4 * length for length in lengths])
    metrics = ranks.start(folder, *layout_keys("tp=2 ep=2 replay_experts=true")).update(batch, 1).metrics
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)


def test_a_users_family_equals_transformers(ranks, model_folder, batch, tmp_path):
    folder = model_folder("llama", model_type="ernie4_5")
    settings = [
        f"model.family={ROOT}/tests/support/own_family.py:Ernie",
        f"rollout.temperature={TEMPERATURE}",
    ]
    actor = ranks.start(folder, *settings, "actor.tp=2")
    assert_same_logprobs(actor, folder, batch)
    assert_same_logprobs(actor, exported(actor, folder, tmp_path), batch)


def test_a_rank_names_a_tensor_that_is_not_finite(ranks, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    name, tensors = "model.layers.3.mlp.up_proj.weight", read_tensors(folder)
    tensors[name][-1, 0] = math.nan
    write_shards(folder, tensors)
    with pytest.raises(InputError, match=f"{name} in .* holds NaN"):
        ranks.start(folder)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("deepseek_v3", f"tp=2 pp=2 ep=2 recompute=full {SMALL}"),
        ("glm4_moe", "cp=2"),
        *(
            pytest.param(kind, "tp=2 ep=2", marks=pytest.mark.slow)
            for kind in ("glm4_moe_lite", "minimax_m2", "kimi_k25")
        ),
    ],
)
def test_experts_are_replayed_in_the_layers_that_have_them(ranks, model_folder, batch, kind, layout):
    """Transformers is held to other experts in each layer by a huge bias. -1 leaves a layer to its router."""
    folder = model_folder(kind)
    model = tiny_models.load_model(folder)
    top_k = model.config.get_text_config().num_experts_per_tok
    first = -1 if kind == "minimax_m2" else 0  # in the others, the first layer is dense
    routes = [[first] * top_k, [0, 1, 2][:top_k], [-1] * top_k, [5, 6, 7][:top_k]]
    for layer in (1, 3):
        [bias] = tiny_models.frozen_tensors(model.get_decoder().layers[layer]).values()
        bias[routes[layer]] = 100
    tiny_models.policy_loss(model, batch).backward()

    lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
    of_token = [expert for route in routes for expert in route]
    batch = batch.replace(routed_experts=[of_token * length for length in lengths])
    metrics = ranks.start(folder, *layout_keys(f"{layout} replay_experts=true")).update(batch, 1).metrics
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
