"""The trainer as a GPU runs it, against transformers, on Megatron and Transformer Engine's real Python.

Compiled kernels are replaced by torch, and Triton's are interpreted: see `tests/transformer_engine_on_cpu`.
"""

import ast
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch
from megarl.errors import InputError
from megarl.models import model_folder as hub
from megarl.models.hf_config import read_architecture
from megarl.planning.trainer_memory import kept_per_token
from tests.support.transformer_engine_on_cpu import INSTALLED_AT, deep_ep
from tests.support.workers import ROOT, Ranks, discarded_on_failure, layout_keys, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_float32_tensors import EVERY_KIND, PUBLISHED_IN_FLOAT32, check_float32_tensors
from tests.training.test_parity import (
    PLAIN_DESCENT,
    SMALL,
    TEMPERATURE,
    check_gradient,
    expected_gradient,
    expected_training,
)
from tests.training.test_trainer import check_critic

SOLUTIONS = ROOT.parent / "shared/data/gsm8k/example_model_solutions.jsonl"
# The fused MoE permutation is in Triton, which takes the interpreter a second a token. One test has it.
UNFUSED = "megatron.moe_permute_fusion=false"
PRECISION_AWARE = "megatron.use_precision_aware_optimizer=true"

pytestmark = [pytest.mark.workers, pytest.mark.long]


@pytest.fixture(scope="module")
def _gpu_ranks(ray, tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("logs"), "tests.support.gpu_rank:GpuRank")
    yield ranks
    ranks.discard()


@pytest.fixture
def gpu_ranks(_gpu_ranks, request):
    _gpu_ranks.pool().call("set_apex", False)
    yield from discarded_on_failure(_gpu_ranks, request)


def kernels_called(ranks):
    return set(ranks.pool().call_one(0, "kernel_calls"))


@pytest.mark.parametrize(
    ("kind", "layout", "apex"),
    [
        ("llama", "", False),
        ("llama3", "overlap_grad_reduce=true", True),
        ("qwen2", f"tp=2 pp=2 vpp=2 {SMALL}", False),
        ("qwen3", f"tp=2 cp=2 recompute=selective {SMALL}", True),
        ("llama", f"pp=2 dp=2 recompute=layers overlap_param_gather=true {SMALL}", False),
        ("qwen3_moe", f"tp=2 ep=2 recompute=selective {UNFUSED}", False),
        ("qwen3_moe", f"pp=2 cp=2 ep=2 recompute=full {UNFUSED}", True),
        ("deepseek_v3", f"tp=2 cp=2 ep=2 recompute=selective {UNFUSED}", False),
        pytest.param("moonlight", f"tp=2 pp=2 ep=2 recompute=full {UNFUSED}", True, marks=pytest.mark.slow),
        ("glm4_moe", f"tp=2 pp=2 ep=2 {UNFUSED}", False),
        ("gpt_oss", f"tp=2 cp=2 ep=2 recompute=selective {UNFUSED}", False),
        ("qwen3_5_moe", f"tp=2 cp=2 ep=2 recompute=selective {UNFUSED}", False),
        ("gemma3", "tp=2 pp=2", False),
        *(
            pytest.param(kind, f"{layout} {UNFUSED}", True, marks=pytest.mark.slow)
            for kind, layout in [
                ("gpt_oss", "pp=2 dp=2 ep=2 overlap_param_gather=true megatron.moe_grouped_gemm=false"),
                ("qwen3_5", "tp=2 pp=2 sequence_parallel=false share_prompts=false"),
                ("qwen3_next", "tp=2 pp=2 etp=2 recompute=full"),
                ("gemma3_text", "tp=2 cp=2 recompute=selective"),
                ("gemma4", "tp=2 pp=2"),
                ("gemma4_moe", "tp=2 cp=2 ep=2 recompute=selective"),
                ("glm4_moe_lite", "tp=2 ep=2"),
                ("minimax_m2", "tp=2 cp=2 ep=2 recompute=selective"),
            ]
        ),
    ],
)
def test_transformer_engine_gives_the_gradient_of_transformers(
    gpu_ranks, model_folder, batch, kind, layout, apex
):
    gpu_ranks.pool().call("set_apex", apex)
    check_gradient(gpu_ranks, model_folder(kind), batch, layout, entropy_coef=0.1)
    expected = {"generic_gemm", "rmsnorm_bwd", "multi_tensor_adam"}
    if read_architecture(model_folder(kind)).experts and "moe_grouped_gemm=false" not in layout:
        expected.add("te_general_grouped_gemm")
    assert kernels_called(gpu_ranks) >= expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v3", "glm4_moe", "gpt_oss", "qwen3_next", "gemma3_text"])
def test_transformer_engine_gives_a_critic_the_values_and_gradient_too(gpu_ranks, model_folder, batch, kind):
    check_critic(gpu_ranks, model_folder, batch, kind, f"tp=2 {UNFUSED}")
    assert "generic_gemm" in kernels_called(gpu_ranks)


def test_the_fused_moe_permutation_gives_the_gradient_of_transformers(gpu_ranks, model_folder, batch):
    folder = model_folder("qwen3_moe", num_hidden_layers=1)
    check_gradient(gpu_ranks, folder, batch.select([2]), "tp=2 ep=2")


@pytest.mark.parametrize("apex", [False, True])
def test_the_portable_layers_use_apex_if_it_is_there(gpu_ranks, model_folder, batch, apex):
    gpu_ranks.pool().call("set_apex", apex)
    check_gradient(gpu_ranks, model_folder("llama"), batch, f"transformer_engine=false tp=2 {SMALL}")
    assert kernels_called(gpu_ranks) & {"generic_gemm", "wgrad_gemm_accum_fp32"} == (
        {"wgrad_gemm_accum_fp32"} if apex else set()
    )


@pytest.mark.parametrize(
    ("kind", "changes", "layout"),
    [
        ("qwen2", {}, ""),
        ("qwen2", {}, "tp=2 cp=2 recompute=attention"),
        ("deepseek_v3", {"first_k_dense_replace": 4}, "tp=2 sequence_parallel=false"),
        # Every token goes to every expert, so that rounding cannot change the choice.
        ("gpt_oss", {"num_experts_per_tok": 4, "swiglu_limit": 7.0}, f"tp=2 cp=2 {UNFUSED}"),
    ],
)
def test_fused_attention_agrees_with_transformers_within_bfloat16_precision(
    gpu_ranks, model_folder, batch, kind, changes, layout
):
    folder = model_folder(kind, **changes)
    logprobs, _, _, gradient = expected_gradient(folder, batch, 0.0)
    settings = ["model.dtype=bfloat16", f"rollout.temperature={TEMPERATURE}"]
    # A hundred times the gradient, so that it stands out of the weights' rounding.
    actor = gpu_ranks.start(folder, *settings, *layout_keys(f"{layout} {PLAIN_DESCENT} lr=1e9"))
    ours = actor.logprobs(batch, torch.ones(len(batch), dtype=torch.bool)).values[batch.response_mask.values]
    assert (ours - logprobs).abs().mean() < 0.03
    before = weights_of(actor)
    actor.update(batch, 1)
    after = weights_of(actor)
    for name in (name for name in gradient if name.endswith(("proj.weight", "sinks"))):
        assert ((before[name] - after[name]) / 100 - gradient[name]).norm() < 0.1 * gradient[name].norm(), (
            name
        )
    cudnn, flash = (
        {"fused_attn_fwd", "fused_attn_bwd"},
        {"flash_attention_forward", "flash_attention_backward"},
    )
    assert kernels_called(gpu_ranks) & (cudnn | flash) == (flash if kind == "gpt_oss" else cudnn)
    described = gpu_ranks.pool().call_one(0, "describe")
    assert f"layers, {'FlashAttention' if kind == 'gpt_oss' else 'cuDNN attention'}, " in described


@pytest.mark.parametrize("rows", [range(13), [0]])  # one row leaves a rank with an empty micro-batch
def test_deep_ep_gives_the_gradient_of_transformers(gpu_ranks, model_folder, batch, rows):
    check_gradient(
        gpu_ranks, model_folder("qwen3_moe"), batch.select(rows), f"dp=2 ep=2 deep_ep=true {UNFUSED}"
    )
    assert "deep_ep_dispatch" in kernels_called(gpu_ranks)


def test_the_deep_ep_stand_in_matches_the_installed_interface():
    """DeepEP cannot be imported without a driver, so its source is read."""
    folder = Path(importlib.util.find_spec("deep_ep").origin).parent
    package = ast.walk(ast.parse((folder / "__init__.py").read_text()))
    exported = {name.name for node in package if isinstance(node, ast.ImportFrom) for name in node.names}
    assert exported >= {"Buffer", "EventHandle", "EventOverlap"}
    source = ast.walk(ast.parse((folder / "buffers" / "legacy.py").read_text()))
    real = {
        node.name: [arg.arg for arg in node.args.args] for node in source if isinstance(node, ast.FunctionDef)
    }
    for name in ("__init__", "get_dispatch_layout", "dispatch", "combine", "set_num_sms"):
        assert set(inspect.signature(getattr(deep_ep.Buffer, name)).parameters) <= set(real[name]), name


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 optimizer_offload=true",
        "tp=2 dp=2 cpu_adam=true",
        "cpu_adam=true megatron.optimizer_offload_fraction=0.5 optimizer_offload=true",
    ],
)
def test_every_adam_takes_the_same_steps_as_torch_adamw(gpu_ranks, model_folder, batch, layout):
    history, weights = expected_training(model_folder("llama"), batch)
    settings = layout_keys(f"{layout} lr=2e-3 weight_decay=0.1 megatron.adam_eps=1e-6")
    actor = gpu_ranks.start(model_folder("llama"), *settings)
    steps = [actor.update(batch, step).metrics for step in (1, 2, 3)]
    ours = [metrics[name] for metrics in steps for name in ("actor/loss", "actor/grad_norm")]
    assert ours == pytest.approx(history, abs=5e-5)
    torch.testing.assert_close(weights_of(actor), weights, atol=5e-5, rtol=0)
    assert ("multi_tensor_adam" in kernels_called(gpu_ranks)) == (not layout.endswith("cpu_adam=true"))


@pytest.mark.parametrize(
    ("kind", "dtype", "first", "second"),
    [
        ("qwen3_moe", "float32", f"tp=2 ep=2 {UNFUSED}", "transformer_engine=false pp=2"),
        pytest.param(
            "deepseek_v3",
            "float32",
            f"tp=2 ep=2 {UNFUSED}",
            "transformer_engine=false pp=2",
            marks=pytest.mark.slow,
        ),
        *(
            pytest.param(
                kind, "float32", f"tp=2 {UNFUSED}", "transformer_engine=false", marks=pytest.mark.slow
            )
            for kind in ("gpt_oss", "qwen3_5_moe", "gemma3")
        ),
        ("qwen2", "float32", "transformer_engine=false dp=2", "tp=2 cpu_adam=true"),
        ("llama", "bfloat16", "cpu_adam=true", PRECISION_AWARE),
        ("llama", "bfloat16", f"{PRECISION_AWARE} megatron.exp_avg_dtype=bf16", "optimizer_offload=true"),
    ],
)
def test_checkpoints_move_between_layer_specs_and_adams(
    gpu_ranks, model_folder, batch, tmp_path, kind, dtype, first, second
):
    def start(layout, seed):
        settings = layout_keys(f"{layout} lr=2e-3 megatron.adam_eps=1e-5")
        return gpu_ranks.start(model_folder(kind, seed=seed), f"model.dtype={dtype}", *settings)

    actor = start(first, seed=0)
    actor.update(batch, 1)
    saved = weights_of(actor)
    save(actor, tmp_path / "actor", while_writing=lambda: actor.update(batch, 2))
    unbroken = weights_of(actor)

    actor = start(second, seed=1)
    actor.workers.call("load", tmp_path / "actor")
    torch.testing.assert_close(weights_of(actor), saved, atol=0, rtol=0)
    actor.update(batch, 2)
    # On average: in bfloat16, a difference in the last digit of a master weight can round either way.
    for name, weight in weights_of(actor).items():
        assert (weight - unbroken[name]).abs().mean() <= 0.02 * (unbroken[name] - saved[name]).abs().mean(), (
            name
        )


@pytest.mark.parametrize(
    ("kind", "names", "saved_as", "resumed_as"),
    [
        ("qwen3_5_moe", EVERY_KIND, f"tp=2 ep=2 {PRECISION_AWARE} {UNFUSED}", UNFUSED),
        pytest.param(
            "qwen3_5", PUBLISHED_IN_FLOAT32, "cpu_adam=true dp=2", PRECISION_AWARE, marks=pytest.mark.slow
        ),
        pytest.param(
            "gpt_oss",
            EVERY_KIND,
            f"dp=2 overlap_param_gather=true recompute=selective {UNFUSED}",
            f"cpu_adam=true {UNFUSED}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_float32_tensors_stay_float32_in_transformer_engine_and_under_every_adam(
    gpu_ranks, model_folder, batch, tmp_path, kind, names, saved_as, resumed_as
):
    check_float32_tensors(gpu_ranks, model_folder, batch, tmp_path, kind, names, saved_as, resumed_as)


def test_the_stacked_adapters_of_grouped_experts_equal_pefts(gpu_ranks, model_folder, batch, tmp_path):
    from tests.training.test_lora import check_against_peft  # which imports this module

    # With more experts than these rows have tokens, so that some get none.
    folder = model_folder("qwen3_moe", num_hidden_layers=2, num_experts=32)
    check_against_peft(gpu_ranks, folder, batch.select([0, 2]), f"tp=2 ep=2 {UNFUSED}", tmp_path)
    assert "te_general_grouped_gemm" in kernels_called(gpu_ranks)


def test_fp8_copies_of_the_weights_do_not_outlive_a_pass(gpu_ranks, model_folder, batch):
    actor = gpu_ranks.start(model_folder("llama"))
    actor.workers.call("fill_fp8_caches")
    actor.update(batch, 1)
    assert set(actor.workers.call_one(0, "fp8_caches")) == {0}


def test_precision_aware_adam_needs_master_weights(gpu_ranks, model_folder):
    with pytest.raises(InputError, match=r"needs model\.dtype=bfloat16"):
        gpu_ranks.start(model_folder("llama"), f"actor.{PRECISION_AWARE}")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3", ""),
        ("qwen3", "tp=2 recompute=layers recompute_layers=2"),
        ("qwen3_moe", f"transformer_engine=true {UNFUSED}"),
        ("qwen3_moe", f"transformer_engine=true recompute=selective {UNFUSED}"),
        ("deepseek_v3", f"transformer_engine=true {UNFUSED}"),
        pytest.param("gemma3_text", "", marks=pytest.mark.slow),
        pytest.param("gemma4_moe", f"transformer_engine=true {UNFUSED}", marks=pytest.mark.slow),
        pytest.param("minimax_m2", f"transformer_engine=true {UNFUSED}", marks=pytest.mark.slow),
        pytest.param("gpt_oss", f"transformer_engine=true {UNFUSED}", marks=pytest.mark.slow),
        pytest.param(
            "gpt_oss", f"transformer_engine=true recompute=selective {UNFUSED}", marks=pytest.mark.slow
        ),
    ],
)
def test_planned_activations_cover_what_a_forward_pass_keeps(gpu_ranks, model_folder, kind, layout):
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 8}
    shape |= {} if kind == "qwen3" else {"moe_intermediate_size": 192}
    folder = model_folder(kind, **shape, **({"num_key_value_heads": 8} if kind == "deepseek_v3" else {}))
    actor = gpu_ranks.start(folder, "model.dtype=bfloat16", *layout_keys(layout))
    rows = Batch(group=[0, 0], prompt_ids=[[3] * 255, [4] * 255], response_ids=[[5, 6]] * 2, reward=[0, 1])
    rows = add_advantages(apply_mask(rows, actor.config), actor.config)
    actor.update(rows, 1)  # which allocates the kernels' workspaces
    actor.workers.call("watch_activations")
    actor.update(rows, 2)
    kept = actor.workers.call_one(0, "kept_activations")[0] / 512 / 2
    planned = kept_per_token(actor.role_config, read_architecture(folder))
    print(f"planned {planned}, kept {kept}")
    assert kept == pytest.approx(planned, rel=0.25 if "tp=2" in layout else 0.1)


def test_transformer_engines_core_library_loads_against_the_pinned_cublas():
    """Transformer Engine 2.21.0 fails to load against it."""
    env = os.environ | {"PYTHONPATH": str(INSTALLED_AT)}
    script = "import torch, transformer_engine.common as core; assert core._TE_LIB_CTYPES.nvte_cublas_gemm"
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], env=env, check=True)


def test_no_forward_pass_or_loss_mixes_devices_or_waits_for_a_value(model_folder):
    folders = [
        model_folder("qwen3"),
        model_folder("deepseek_v3", first_k_dense_replace=4),
        model_folder("gemma3_text"),
    ]
    command = [sys.executable, "-W", "ignore", "-m", "tests.support.fake_cuda", *folders]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"}, check=True)


@pytest.mark.slow
@pytest.mark.skipif(not SOLUTIONS.exists(), reason="GSM8K is not at hand")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_smollm2_takes_the_portable_paths_step_on_gsm8k(ranks, gpu_ranks, dtype, tolerance):
    """On the shortest of GSM8K's published groups of four solutions that has a right and a wrong one."""
    folder = hub.model_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True)
    groups = []
    for problem in map(json.loads, SOLUTIONS.read_text().splitlines()):
        solutions = [value for value in problem.values() if isinstance(value, dict)]
        if len({solution["is_correct"] for solution in solutions}) == 2:
            groups.append((problem["question"], solutions))
    question, solutions = min(groups, key=lambda group: len(str(group)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    rows = Batch(
        group=[0] * 4,
        prompt_ids=[prompt["input_ids"]] * 4,
        response_ids=[tokenizer.encode(each["solution"] + tokenizer.eos_token) for each in solutions],
        reward=[float(each["is_correct"]) for each in solutions],
    )
    norms = []
    for pool in (ranks, gpu_ranks):
        actor = pool.start(folder, f"model.dtype={dtype}")
        metrics = actor.update(add_advantages(apply_mask(rows, actor.config), actor.config), 1).metrics
        norms.append(metrics["actor/grad_norm"])
    print(f"{dtype}, {len(rows.response_ids.values)} tokens: gradient norms {norms}")
    assert norms[1] == pytest.approx(norms[0], rel=tolerance) and "generic_gemm" in kernels_called(gpu_ranks)
