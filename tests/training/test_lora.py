"""LoRA on real Megatron ranks and a real engine, against PEFT."""

import json
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from megarl.algorithms import add_advantages
from megarl.errors import InputError
from megarl.models.adapters import Lora
from megarl.models.hf_config import read_architecture
from megarl.planning.trainer_memory import trainer_memory
from megarl.sync.adapter_sync import AdapterSync
from megarl.training.hf_export import export_adapter, export_weights
from tests.e2e import test_live_runs
from tests.support import tiny_models
from tests.support.workers import launched_engines, layout_keys, pass_preflight, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_gpu_branches import UNFUSED, _gpu_ranks, gpu_ranks, kernels_called  # noqa: F401
from tests.training.test_parity import PLAIN_DESCENT, SMALL
from tests.training.test_trainer import HEAD, everything

pytestmark = pytest.mark.workers

LORA = "lora_rank=4 lora_alpha=6"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def load_peft(folder, adapter):
    """With the model's vision tower, which must get no adapter."""
    import peft
    import transformers

    kind = tiny_models.auto_class(transformers.AutoConfig.from_pretrained(folder))
    base = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)
    assert not [str(warning.message) for warning in caught if "missing" in str(warning.message)]
    stored = load_file(adapter / "adapter_model.safetensors")
    assert sum(map(torch.numel, stored.values())) == sum(map(torch.numel, trained(model).values()))
    return model


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def as_peft(actor, folder, out):
    """The actor's adapters, by way of a checkpoint and an export."""
    out.mkdir()
    shutil.copy(folder / "config.json", out)
    save(actor, out / "actor")
    lora = Lora.of(actor.role_config, read_architecture(folder))
    export_adapter(out / "actor", out, lora, actor.config.model)
    return load_peft(folder, out)


@torch.no_grad()
def check_logprobs(actor, model, batch, **options):
    ours = actor.logprobs(batch, everything(batch), **options).values[batch.response_mask.values]
    expected = [tiny_models.logprobs(model, p, r)[mask] for p, r, mask in tiny_models.rows(batch) if r]
    torch.testing.assert_close(ours, torch.cat(expected), atol=5e-5, rtol=0)
    return ours


def check_against_peft(ranks, folder, batch, layout, out):
    actor = ranks.start(folder, *layout_keys(f"{LORA} {layout} {PLAIN_DESCENT}"))
    actor.workers.call("randomize_adapters", 0)
    model = as_peft(actor, folder, out / "before")
    adapted = check_logprobs(actor, model, batch)
    with model.disable_adapter():
        assert (check_logprobs(actor, model, batch, reference=True) - adapted).abs().mean() > 0.01

    tiny_models.policy_loss(model, batch).backward()
    # PEFT gives an expert's gate and up one adapter of twice the rank, in whose B two blocks are zero.
    gradient = {name: factor.grad * (factor != 0) for name, factor in trained(model).items()}
    norm = torch.nn.utils.get_total_norm(gradient.values()).item()
    assert actor.update(batch, 1).metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
    stepped = as_peft(actor, folder, out / "after")
    ours = {name: trained(model)[name] - factor for name, factor in trained(stepped).items()}
    torch.testing.assert_close(ours, gradient, atol=1e-5, rtol=1e-4)

    ours, merged = weights_of(actor), tiny_models.stored_tensors(stepped.merge_and_unload())
    torch.testing.assert_close(ours, {name: merged[name] for name in ours}, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", f"tp=2 pp=2 recompute=full {SMALL}"),
        ("qwen3_moe", "tp=2 pp=2 etp=2"),
        ("moonlight", "tp=2 cp=2 ep=2 recompute=selective"),
        ("qwen3_5", "tp=2 sequence_parallel=false"),
        slow("llama", ""),
        slow("llama", f"dp=2 pp=2 vpp=2 overlap_param_gather=true optimizer_offload=true {SMALL}"),
        slow("qwen2", "tp=2 dp=2 lora_targets=[k_proj,up_proj] overlap_grad_reduce=true"),
        slow("qwen3_moe", "tp=2 pp=2"),
        slow("qwen3_moe", "tp=2 dp=2 ep=2 etp=2 recompute=layers"),
        slow("qwen3_moe", "dp=4 ep=4 overlap_grad_reduce=true lora_targets=up_proj"),
        slow("deepseek_v3", "tp=2 pp=2 ep=2"),
        slow("glm4_moe", "cp=2 ep=2 lora_targets=[o_proj,shared_experts.down_proj]"),
        slow("glm4_moe", "tp=2 pp=2"),
        slow("glm4_moe_lite", "tp=2 ep=2"),
        slow("minimax_m2", "tp=2 pp=2 etp=2"),
        slow("kimi_k25", "pp=2 dp=2 ep=2"),
        slow("gpt_oss", "tp=2 pp=2 ep=2"),
        slow("gemma3", "tp=2 pp=2"),
        slow("gemma4", "tp=2 sequence_parallel=false"),
        slow("gemma4_moe", "tp=2 pp=2 ep=2"),
        slow("qwen3_5_moe", "tp=2 cp=2 ep=2"),
        slow("qwen3_next", "tp=2 pp=2 etp=2"),
    ],
)
def test_logprobs_gradient_and_merged_weights_equal_pefts(ranks, model_folder, batch, tmp_path, kind, layout):
    check_against_peft(ranks, model_folder(kind), batch, layout, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", "tp=2 pp=2 recompute=full"),
        ("qwen2", "tp=2 dp=2 sequence_parallel=false overlap_param_gather=true"),
        ("qwen3_moe", "tp=2 pp=2 etp=2"),
        ("deepseek_v3", "tp=2 cp=2 ep=2 recompute=selective"),
        ("minimax_m2", "tp=2 ep=2"),
        ("gpt_oss", "tp=2 ep=2"),
        ("qwen3_5_moe", "tp=2 ep=2 recompute=selective"),
        ("gemma3_text", "tp=2"),
        ("gemma4_moe", "tp=2 ep=2"),
    ],
)
def test_transformer_engine_layers_equal_peft(gpu_ranks, model_folder, batch, tmp_path, kind, layout):  # noqa: F811
    check_against_peft(gpu_ranks, model_folder(kind), batch, f"{layout} {UNFUSED}", tmp_path)
    assert "generic_gemm" in kernels_called(gpu_ranks)


@pytest.mark.parametrize(
    ("kind", "saved_as", "resumed_as"),
    [
        ("deepseek_v3", "tp=2 pp=2 ep=2", "dp=2"),
        slow("llama", "dp=3 overlap_param_gather=true", "tp=2 pp=2"),
        slow("gpt_oss", "dp=2 ep=2", "tp=2"),
        slow("gemma4_moe", "pp=2", "tp=2"),
    ],
)
def test_a_checkpoint_holds_only_adapters_resumes_in_any_layout_and_checks_its_base(
    ranks, model_folder, batch, tmp_path, kind, saved_as, resumed_as
):
    def start(folder, layout):
        return ranks.start(folder, *layout_keys(f"{LORA} {layout} lr=2e-3 megatron.adam_eps=1e-5"))

    folder, checkpoint = model_folder(kind), tmp_path / "actor"
    base = tiny_models.stored_tensors(tiny_models.load_model(folder))
    actor = start(folder, saved_as)
    torch.testing.assert_close(weights_of(actor), base, atol=0, rtol=0)
    actor.update(batch, 1)
    saved = weights_of(actor)
    save(actor, checkpoint)
    actor.update(batch, 2)
    unbroken = weights_of(actor)
    changed = {name for name in base if not torch.equal(base[name], unbroken[name])}
    assert changed and all("proj" in name and "bias" not in name for name in changed)
    keys = torch.distributed.checkpoint.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    assert {key for key in keys if ".lora_" not in key} == {"updates", "base_checksums"}

    actor = start(folder, resumed_as)
    actor.update(batch, 1)  # from the same first adapters
    torch.testing.assert_close(weights_of(actor), saved, atol=1e-5, rtol=0)
    actor.update(batch, 2)
    actor.workers.call("load", checkpoint)
    actor.update(batch, 2)
    torch.testing.assert_close(weights_of(actor), unbroken, atol=1e-5, rtol=0)

    out = shutil.copytree(folder, tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors"))
    export_weights(checkpoint, out, 40_000, actor.config.model, actor.role_config)
    torch.testing.assert_close(
        tiny_models.stored_tensors(tiny_models.load_model(out)), saved, atol=1e-7, rtol=0
    )

    other = start(model_folder(kind, seed=1), "")
    with pytest.raises(InputError, match=r"model\.path: is not the model on which the adapters"):
        other.workers.call("load", checkpoint)
    with pytest.raises(InputError, match=r"embed_tokens\.weight differs"):
        export_weights(checkpoint, out, 40_000, other.config.model, other.role_config)


def test_a_critic_trains_its_adapters_and_its_head_and_resumes(ranks, model_folder, batch, tmp_path):
    folder, settings = model_folder("llama"), f"{LORA} tp=2 pp=2 lr=1e-2"
    critic = ranks.start(folder, "algorithm.estimator=gae", *layout_keys(settings, "critic"), role="critic")
    critic.workers.call("set_value_head", HEAD.tolist())
    critic.workers.call("randomize_adapters", 0)
    model = as_peft(critic, folder, tmp_path / "saved")
    head = torch.nn.Linear(len(HEAD), 1)
    head.weight.data[0], head.bias.data[0] = HEAD, 0
    loss = tokens = 0
    for row, (prompt, response, mask) in enumerate(tiny_models.rows(batch)):
        if weight := batch.sample_mask[row]:
            hidden = model.get_base_model().model(torch.tensor([prompt + response])).last_hidden_state
            values = head(hidden)[0, len(prompt) - 1 : -1, 0][mask]
            loss += weight * (values - batch.reward[row]).square().sum() / 2
            tokens += weight * len(values)
    (loss / tokens).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in (*trained(model).values(), *head.parameters())])

    before = critic.values(batch, everything(batch))[0]
    metrics = critic.update(add_advantages(batch.replace(values=before), critic.config), 1).metrics
    assert metrics["critic/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert (critic.values(batch, everything(batch))[0].values - before.values).nan_to_num().abs().max() > 0.1
    critic.workers.call("load", tmp_path / "saved" / "actor")
    restored = critic.values(batch, everything(batch))[0]
    torch.testing.assert_close(restored.values, before.values, atol=0, rtol=0, equal_nan=True)


def test_frozen_weights_take_nothing_but_their_own_bytes_as_planned(ranks, model_folder, batch):
    folder = model_folder("qwen3_moe", hidden_size=128, intermediate_size=256, vocab_size=500)
    layout = layout_keys("lora_rank=8 tp=2 dp=2 ep=2")
    actor = ranks.start(folder, "model.dtype=bfloat16", "algorithm.kl_coef=0.1", *layout)
    reference = actor.logprobs(batch, everything(batch), reference=True)
    assert actor.update(batch.replace(ref_logprobs=reference), 1).metrics["actor/grad_norm"] > 0
    [stage] = trainer_memory(actor.config, "actor", read_architecture(folder), 4)
    assert stage.reference == 0 and stage.gradients < stage.weights
    for real in actor.workers.call("bytes_held"):
        assert {name: getattr(stage, name) for name in real} == pytest.approx(real, rel=0.02)


@pytest.mark.slow
def test_an_engine_takes_the_adapters_alone(ranks, model_folder, tmp_path):
    folder = model_folder("qwen2", head_dim=8)
    settings = [*layout_keys(LORA), "rollout.tp=2"]
    with launched_engines(folder, tmp_path, *settings, for_training=True) as engines:
        actor = ranks.start(folder, *layout_keys(f"{LORA} tp=2 pp=2"))
        sync = AdapterSync(actor.workers, engines, None, 2)
        for version in (1, 2):
            actor.workers.call("randomize_adapters", version)
            sync.update_weights(version)
            model = as_peft(actor, folder, tmp_path / f"version{version}")
            for completion in test_live_runs.sample(engines, 8, 16):
                expected = tiny_models.logprobs(model, test_live_runs.PROMPT, completion.token_ids)
                assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
                assert completion.weight_version == version
        adapters = sum(factor.nbytes for factor in trained(model).values())
        assert adapters < sync.bytes_sent < 1.3 * adapters  # with the files' headers

        unbroken = test_live_runs.sample(engines, 1, 200, temperature=0)[0]
        with ThreadPoolExecutor() as pool:
            running = pool.submit(test_live_runs.sample, engines, 1, 200, 0)
            for version in range(3, 6):
                sync.update_weights(version)
        assert running.result()[0].token_ids == unbroken.token_ids


@pytest.mark.slow
def test_the_cluster_recipe_passes_preflight_and_its_run_exports_an_adapter(model_folder, tmp_path):
    recipe, tokenizer = "cluster/llama3.3-70b-lora", model_folder("llama")
    result, out = pass_preflight(recipe, tokenizer, tmp_path, "algorithm.kl_coef=0.1")
    for subject in ("engine against trainer", "trainer against transformers", "resumed trainer"):
        assert f"\nok      {subject}" in result.stdout
    print(result.stdout)

    megarl = [sys.executable, "-m", "megarl"]
    subprocess.check_call([*megarl, "export", out / "run", tmp_path / "adapter", "--adapter", "--step=2"])
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["r"] == 32
    base, merged = (
        tiny_models.stored_tensors(tiny_models.load_model(out / name)) for name in ("model", "export")
    )
    by_peft = tiny_models.stored_tensors(load_peft(out / "model", tmp_path / "adapter").merge_and_unload())
    torch.testing.assert_close(merged, by_peft, atol=1e-7, rtol=0)
    assert max((merged[name] - base[name]).abs().max() for name in base) > 1e-5
