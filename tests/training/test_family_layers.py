"""What gpt-oss, Qwen3.5 and Gemma have that the parity matrix does not show, on real Megatron ranks."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch
from megarl.config import load_config
from megarl.config.schema.model import ModelConfig
from megarl.training.hf_export import export_weights
from tests.support import tiny_models
from tests.support.transformer_engine_on_cpu import INSTALLED_AT
from tests.support.workers import ROOT, layout_keys, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_parity import check_gradient

pytestmark = pytest.mark.workers

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def branching_rows():
    """Rows that branch at several depths, after more tokens than any kernel takes at once."""
    generator = torch.Generator().manual_seed(1)
    prompt, trunk, *ends = (
        torch.randint(3, tiny_models.VOCAB, (count,), generator=generator).tolist()
        for count in (70, 9, 1, 2, 20, 3)
    )
    responses = [trunk + ends[0], trunk[:1] + ends[1], trunk + ends[2], ends[3], trunk[:4]]
    rows = Batch(group=[0] * 5, prompt_ids=[prompt] * 5, response_ids=responses, reward=[0, 1, 3, 2, 0])
    config = load_config(None, [])
    return add_advantages(apply_mask(rows, config), config)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_5", "tp=2 cp=2"),
        ("qwen3_5", "share_prompts=false"),
        ("gpt_oss", "tp=2 cp=2 ep=4"),
        pytest.param("qwen3_next", "cp=4 recompute=full", marks=slow),
        pytest.param("gemma3", "cp=3", marks=slow),
        pytest.param("gemma4_moe", "cp=2 ep=2", marks=slow),
    ],
)
def test_states_and_windows_follow_each_rows_own_path(ranks, model_folder, branching_rows, kind, layout):
    check_gradient(ranks, model_folder(kind), branching_rows, layout)


def test_mxfp4_experts_load_as_transformers_dequantises_them(ranks, model_folder, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = shutil.copytree(model_folder("gpt_oss", intermediate_size=64), tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    expected, generator = dict(stored), torch.Generator().manual_seed(0)
    for name in (name for name in expected if name.endswith(("gate_up_proj", "down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(118, 126, groups, generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    actor = ranks.start(folder, *layout_keys("tp=2 ep=2"))
    torch.testing.assert_close(weights_of(actor), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "saved_as", "resumed_as"),
    [
        ("qwen3_5_moe", "tp=2 ep=2", "pp=2 dp=2"),
        pytest.param("gpt_oss", "tp=2 dp=2 ep=4", "pp=2", marks=slow),
        pytest.param("qwen3_5", "dp=2 pp=2", "tp=2", marks=slow),
        pytest.param("qwen3_next", "tp=2 etp=2", "cp=2 ep=2", marks=slow),
        pytest.param("gemma3", "tp=2 pp=2", "dp=2", marks=slow),
        pytest.param("gemma4_moe", "tp=2 pp=2 ep=2", "dp=2", marks=slow),
        pytest.param("minimax_m2", "tp=2 ep=2", "pp=2", marks=slow),
        pytest.param("gemma3_text", "", "tp=2 pp=2", marks=slow),
    ],
)
def test_a_checkpoint_resumes_and_its_export_keeps_what_did_not_train(
    ranks, model_folder, batch, tmp_path, kind, saved_as, resumed_as
):
    folder = shutil.copytree(model_folder(kind), tmp_path / "model")
    original = load_file(folder / "model.safetensors")
    if kind.startswith("qwen"):  # the published files have a layer that predicts a second token
        original["mtp.fc.weight"] = torch.randn(32, 64)
        save_file(original, folder / "model.safetensors")
    adam = "lr=2e-3 megatron.adam_eps=1e-5"
    actor = ranks.start(folder, *layout_keys(f"{saved_as} {adam}"))
    actor.update(batch, 1)
    saved = weights_of(actor)
    save(actor, tmp_path / "actor", while_writing=lambda: actor.update(batch, 2))
    unbroken = weights_of(actor)

    actor = ranks.start(folder, *layout_keys(f"{resumed_as} {adam}"))
    actor.workers.call("load", tmp_path / "actor")
    actor.update(batch, 2)
    torch.testing.assert_close(weights_of(actor), unbroken, atol=5e-5, rtol=0)

    out = shutil.copytree(folder, tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors"))
    export_weights(tmp_path / "actor", out, 40_000, ModelConfig(path=str(folder)))
    torch.testing.assert_close(tiny_models.stored_tensors(tiny_models.load_model(out)), saved, atol=0, rtol=0)
    exported = {name: t for file in out.glob("*.safetensors") for name, t in load_file(file).items()}
    untrained = {name: t for name, t in original.items() if any(w in name for w in ("vis", "modal", "mtp"))}
    assert bool(untrained) == (kind not in ("gpt_oss", "gemma3_text", "minimax_m2"))
    torch.testing.assert_close(exported, saved | untrained, atol=0, rtol=0)


@pytest.mark.long
@pytest.mark.skipif(not (INSTALLED_AT / "fla").exists(), reason="`make test` installs flash-linear-attention")
def test_flash_linear_attention_gives_what_the_torch_kernels_give():
    command = [sys.executable, "-W", "ignore", "-m", "tests.support.interpreted_delta_net"]
    subprocess.run(command, cwd=ROOT, check=True)
