"""GLM-5 and DeepSeek-V3.2 on real ranks. `test_parity.py` has their layouts; this has the rest."""

import shutil

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.config import Config, load_config
from megarl.errors import InputError
from megarl.models.hf_config import parse_architecture
from megarl.training.layout import check_layout
from tests.support import tiny_models
from tests.support.branching import branching_batch
from tests.support.model_files import (
    edit_json,
    narrow_folder,
    quantise_folder,
    read_tensors,
    to_block_fp8,
    write_shards,
)
from tests.support.workers import layout_keys, pass_preflight, weights_of
from tests.training.test_gpu_branches import UNFUSED, _gpu_ranks, gpu_ranks, kernels_called  # noqa: F401
from tests.training.test_lora import check_against_peft
from tests.training.test_parity import PLAIN_DESCENT, SMALL, TEMPERATURE, check_gradient, expected_gradient
from tests.training.test_published_folders import exported
from tests.training.test_trainer import check_critic, everything

GLM, DEEPSEEK = "glm_moe_dsa", "deepseek_v32"
SHARING = {"num_hidden_layers": 4, "index_topk_pattern": "FSSF"}

on_workers = pytest.mark.workers
slow = pytest.mark.slow


@pytest.mark.parametrize("kind", [GLM, DEEPSEEK])
def test_the_selection_matters_in_the_tiny_models(model_folder, kind):
    sparse, dense = (
        tiny_models.logprobs(tiny_models.load_model(folder), list(range(3, 20)), list(range(20, 40)))
        for folder in (model_folder(kind), model_folder(kind, index_topk=512))
    )
    assert (sparse - dense).abs().mean() > 0.1


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (GLM, {"indexer_rope_interleave": False}, "indexer_rope_interleave = False is not supported"),
        (DEEPSEEK, {"indexer_rope_interleave": True}, "indexer_rope_interleave = True is not supported"),
        (GLM, {"rope_interleave": False}, "rope_interleave = False is not supported"),
        (GLM, {"index_topk_pattern": "SFFFFFFF"}, "begin with 'full'"),
        (GLM, {"index_topk_pattern": "FS"}, "for each layer"),
        (GLM, {"index_topk": 0}, "must be positive"),
        (DEEPSEEK, {"index_head_dim": 64}, "index_head_dim = 64 is not supported"),
        (DEEPSEEK, {"mlp_layer_types": ["sparse"] * 4}, "mlp_layer_types"),
        (DEEPSEEK, {"first_k_dense_replace": 4}, "must be less than num_hidden_layers"),
    ],
)
def test_a_config_that_trainer_and_engine_would_not_both_follow_is_refused(kind, changes, message):
    with pytest.raises(InputError, match=message):
        parse_architecture(tiny_models.stated_config(kind, **changes), kind)


def test_a_pipeline_stage_must_begin_with_an_indexer():
    model = parse_architecture(tiny_models.stated_config(GLM, **SHARING), GLM)
    check_layout("actor", load_config(None, layout_keys("pp=2 first_stage_layers=3")).actor, model)
    with pytest.raises(InputError, match=r"cannot begin with layer 2, .* one of 0, 3$"):
        check_layout("actor", load_config(None, layout_keys("pp=2")).actor, model)


@on_workers
@slow
@pytest.mark.parametrize(
    "layout",
    [
        "tp=2 cp=2 recompute=full",
        "",
        "tp=4 recompute=layers recompute_layers=2",
        "pp=2 first_stage_layers=3 cp=2 max_tokens_per_microbatch=40",
    ],
)
def test_shared_selections_on_prefix_trees_give_the_gradient_of_transformers(ranks, model_folder, layout):
    trees = add_advantages(apply_mask(branching_batch(0), Config()), Config())
    check_gradient(ranks, model_folder(GLM, **SHARING), trees, layout)


@on_workers
@pytest.mark.parametrize(
    ("kind", "layout"),
    [(DEEPSEEK, "tp=2 ep=2"), pytest.param(GLM, "tp=2 cp=2 recompute=selective", marks=slow)],
)
def test_lora_equals_peft(ranks, model_folder, batch, tmp_path, kind, layout):
    check_against_peft(ranks, model_folder(kind), batch, layout, tmp_path)


@on_workers
@slow
@pytest.mark.parametrize(("kind", "layout"), [(DEEPSEEK, "tp=2 cp=2 ep=2"), (GLM, "tp=2 pp=2")])
def test_a_critic_equals_transformers(ranks, model_folder, batch, kind, layout):
    check_critic(ranks, model_folder, batch, kind, layout)


@on_workers
@slow
@pytest.mark.parametrize("kind", [GLM, DEEPSEEK])
def test_experts_are_replayed(ranks, model_folder, batch, kind):
    """Transformers is held to other experts by a huge bias."""
    model = tiny_models.load_model(model_folder(kind))
    routes = [[0, 0]] + [[4, 5 + layer % 3] for layer in range(1, model.config.num_hidden_layers)]
    for layer, route in zip(model.model.layers[1:], routes[1:], strict=True):
        layer.mlp.gate.e_score_correction_bias[route] = 100
    tiny_models.policy_loss(model, batch).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()

    lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
    of_token = [expert for route in routes for expert in route]
    batch = batch.replace(routed_experts=[of_token * length for length in lengths])
    actor = ranks.start(model_folder(kind), *layout_keys(f"tp=2 cp=2 ep=2 replay_experts=true {SMALL}"))
    assert actor.update(batch, 1).metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)


@on_workers
@pytest.mark.parametrize("kind", [DEEPSEEK, pytest.param(GLM, marks=slow)])
def test_an_fp8_folder_trains_resumes_and_exports_with_its_indexer_unchanged(
    ranks, model_folder, batch, tmp_path, kind
):
    folder = shutil.copytree(model_folder(kind), tmp_path / "model")
    own, tile = read_tensors(folder), [20, 12]
    layers = len(tiny_models.load_model(folder).model.layers)
    mtp = {f"model.layers.{layers}.self_attn.indexer.k_norm.bias": torch.ones(128)}
    widened = quantise_folder(folder, own | mtp, tile)
    stored = read_tensors(folder)
    for name in (name for name in own if name.endswith(("wq_b.weight", "wk.weight"))):
        stored[name], stored[f"{name}_scale_inv"], widened[name] = to_block_fp8(own[name], tile)
    write_shards(folder, stored)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)

    actor = ranks.start(folder, *layout_keys("tp=2 pp=2 lr=1e-2 weight_decay=0.1"))
    torch.testing.assert_close(weights_of(actor), {name: widened[name] for name in own}, atol=0, rtol=0)
    actor.update(batch, 1)
    trained, out = weights_of(actor), exported(actor, folder, tmp_path)
    for name in (name for name in own if "self_attn" in name):
        assert torch.equal(trained[name], widened[name]) == ("indexer" in name), name
    torch.testing.assert_close(read_tensors(out), widened | trained, atol=0, rtol=0)

    actor = ranks.start(model_folder(kind, seed=1), "actor.dp=2")
    actor.workers.call("load", tmp_path / "actor")
    torch.testing.assert_close(weights_of(actor), trained, atol=0, rtol=0)


@on_workers
@slow
@pytest.mark.parametrize("lora", [False, True])
def test_transformer_engines_layers_give_the_same(gpu_ranks, model_folder, batch, tmp_path, lora):  # noqa: F811
    layout = f"tp=2 cp=2 ep=2 recompute=selective {UNFUSED}"
    if lora:
        check_against_peft(gpu_ranks, model_folder(DEEPSEEK), batch, layout, tmp_path)
    else:
        check_gradient(gpu_ranks, model_folder(GLM), batch, layout)
    assert "generic_gemm" in kernels_called(gpu_ranks)


@on_workers
@slow
def test_bfloat16_agrees_within_its_precision_and_keeps_float32_tensors(ranks, model_folder, batch, tmp_path):
    # Every token goes to every expert and sees every key, so that rounding cannot change a choice.
    folder = model_folder(GLM, **SHARING, num_experts_per_tok=8, index_topk=512)
    logprobs, _, _, gradient = expected_gradient(folder, batch, 0.0)
    folder = shutil.copytree(folder, tmp_path / "model")
    stored = narrow_folder(folder, but="k_norm|weights_proj|correction_bias")
    settings = ["model.dtype=bfloat16", f"rollout.temperature={TEMPERATURE}"]
    # A hundred times the gradient, so that it stands out of the weights' rounding.
    actor = ranks.start(folder, *settings, *layout_keys(f"tp=2 {PLAIN_DESCENT} lr=1e9"))
    ours = actor.logprobs(batch, everything(batch)).values[batch.response_mask.values]
    assert (ours - logprobs).abs().mean() < 0.03
    actor.update(batch, 1)
    for name, after in weights_of(actor).items():
        if "indexer" in name:
            assert torch.equal(after, stored[name].to(after.dtype)), name
        elif "self_attn" in name and "proj" in name:
            assert ((stored[name] - after) / 100 - gradient[name]).norm() < 0.1 * gradient[name].norm(), name


@on_workers
@slow
def test_the_cluster_recipe_passes_preflight(model_folder, tmp_path):
    result, _ = pass_preflight("cluster/glm5-grpo", model_folder("llama"), tmp_path)
    print(result.stdout)
    for subject in ("engine against trainer", "trainer against transformers", "resumed trainer"):
        assert f"\nok      {subject}" in result.stdout
