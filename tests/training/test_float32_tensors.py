"""Tensors that a bfloat16 model publishes in float32, on real ranks."""

import json
import shutil

import pytest
import torch

from megarl.training.hf_export import export_weights
from tests.support.model_files import narrow_folder, read_tensors
from tests.support.workers import layout_keys, weights_of
from tests.training.test_checkpoints import save
from tests.training.test_parity import PLAIN_DESCENT, SMALL, TEMPERATURE, expected_gradient

pytestmark = pytest.mark.workers

PUBLISHED_IN_FLOAT32 = r"A_log|linear_attn\.norm"  # by Qwen3.5
EVERY_KIND = r"layers\.0\.|layers\.1\.self_attn|embed_tokens|lm_head|model\.norm"
BFLOAT16 = "model.dtype=bfloat16"


def export(actor, folder, checkpoint, out):
    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    export_weights(checkpoint, out, 100_000, actor.config.model, actor.role_config)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    return read_tensors(out)


def assert_equal(first, second):
    """Compares the dtypes as well as the values."""
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def check_float32_tensors(ranks, model_folder, batch, tmp_path, kind, names, saved_as, resumed_as):
    # Every token goes to every expert, so that rounding cannot change the choice.
    changes = {"qwen3_5_moe": {"num_experts_per_tok": 4}}
    changes["gpt_oss"] = changes["qwen3_5_moe"] | {"swiglu_limit": 7.0}
    folder = shutil.copytree(model_folder(kind, **changes.get(kind, {})), tmp_path / "model")
    published = narrow_folder(folder, but=names)
    _, _, before, gradient = expected_gradient(folder, batch, 0.0)
    settings = [BFLOAT16, f"rollout.temperature={TEMPERATURE}"]
    actor = ranks.start(folder, *settings, *layout_keys(f"{saved_as} {PLAIN_DESCENT} lr=1e6"))
    assert_equal(weights_of(actor), before)

    # A step of a tenth of the gradient, most of which bfloat16 would round away.
    actor.update(batch, 1)
    trained = weights_of(actor)
    wide = [name for name in before if name in published and published[name].dtype == torch.float32]
    assert wide
    for name in wide:
        error = (before[name] - trained[name]) * 10 - gradient[name]
        assert error.norm() < 0.25 * gradient[name].norm(), name

    save(actor, tmp_path / "actor")
    exported = export(actor, folder, tmp_path / "actor", tmp_path / "out")
    for name in before.keys() & published.keys():
        assert_equal(exported[name], trained[name].to(published[name].dtype))

    actor = ranks.start(folder, *settings, *layout_keys(f"{resumed_as} lr=0"))
    actor.workers.call("load", tmp_path / "actor")
    assert_equal(weights_of(actor), trained)
    actor.update(batch, 2)  # which would bring back master weights that were stale
    assert_equal(weights_of(actor), trained)


@pytest.mark.parametrize(
    ("kind", "names", "saved_as", "resumed_as"),
    [
        ("qwen3_5", PUBLISHED_IN_FLOAT32, "tp=2 dp=2 optimizer_offload=true", "pp=2"),
        ("llama", EVERY_KIND, f"pp=2 dp=2 overlap_param_gather=true recompute=full {SMALL}", "tp=2"),
        pytest.param("gpt_oss", EVERY_KIND, "tp=2 ep=2", "dp=2", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", EVERY_KIND, "cp=2 ep=2", "tp=2 etp=2", marks=pytest.mark.slow),
    ],
)
def test_float32_tensors_load_train_resume_and_export_in_float32(
    ranks, model_folder, batch, tmp_path, kind, names, saved_as, resumed_as
):
    check_float32_tensors(ranks, model_folder, batch, tmp_path, kind, names, saved_as, resumed_as)


def test_a_checkpoint_with_those_tensors_in_bfloat16_resumes_from_its_master_weights(
    ranks, model_folder, batch, tmp_path
):
    """A model that is wholly float32 trains wholly in bfloat16, as every model did in earlier releases."""
    folder = shutil.copytree(model_folder("qwen3_5"), tmp_path / "model")
    actor = ranks.start(folder, BFLOAT16, "actor.lr=1e-3")
    actor.update(batch, 1)
    saved = weights_of(actor)
    save(actor, tmp_path / "actor")
    narrow_folder(folder, but=PUBLISHED_IN_FLOAT32)
    exported = export(actor, folder, tmp_path / "actor", tmp_path / "out")
    rounded = {name: tensor.bfloat16() for name, tensor in saved.items()}
    assert_equal({name: exported[name] for name in saved}, rounded)

    actor = ranks.start(folder, BFLOAT16, "actor.dp=2")
    actor.workers.call("load", tmp_path / "actor")
    resumed = weights_of(actor)
    assert_equal({name: tensor.bfloat16() for name, tensor in resumed.items()}, rounded)
    finer = {name for name in saved if not torch.equal(resumed[name], saved[name])}
    assert finer == {name for name in saved if name.endswith(("A_log", "linear_attn.norm.weight"))}


def test_float32_tensors_stay_float32_under_lora_and_in_its_merged_export(
    ranks, model_folder, batch, tmp_path
):
    folder = shutil.copytree(model_folder("qwen3_5"), tmp_path / "model")
    published = narrow_folder(folder, but=PUBLISHED_IN_FLOAT32)
    actor = ranks.start(folder, BFLOAT16, "actor.lora_rank=2")
    save(actor, tmp_path / "actor")
    assert_equal(export(actor, folder, tmp_path / "actor", tmp_path / "out"), published)
    assert all(torch.equal(tensor, published[name].float()) for name, tensor in weights_of(actor).items())
