"""Exports of stored runs, which need no rank."""

import json
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from megarl.controller.runs import export
from megarl.errors import InputError
from megarl.runs.export import export_checkpoint
from megarl.training import hf_export
from tests.support import tiny_models
from tests.support.model_files import edit_json

RELEASE = Path(__file__).parents[1] / "releases" / "58f637b"
MANUAL = Path(__file__).parents[2] / "docs" / "lora.md"
ROPE = {"rope_type": "linear", "factor": 4.0}


def stored_run(name, tmp_path, **overrides):
    run = shutil.copytree(RELEASE / name, tmp_path / name)
    path = run / "checkpoints" / "step_000002" / "state.json"
    state = json.loads(path.read_text())
    model = state["config"]["model"]
    model |= {"path": str(RELEASE / Path(model["path"]).name), "overrides": overrides}
    path.write_text(json.dumps(state))
    return run, Path(model["path"])


@pytest.mark.parametrize("name", ["moe", "lora"])
def test_the_checkpoints_metadata_is_read_once_for_all_shards(tmp_path, name):
    run, _ = stored_run(name, tmp_path)
    with mock.patch("pickle.load", wraps=pickle.load) as load:
        export(run, tmp_path / "out", shard_bytes=1)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 10
    assert sum(Path(getattr(c.args[0], "name", "")).name == ".metadata" for c in load.call_args_list) == 1


def test_an_adapter_that_needs_overrides_needs_a_base_that_has_them(tmp_path):
    (run, original), out = stored_run("lora", tmp_path, rope_scaling=ROPE), tmp_path / "out"
    with pytest.raises(InputError, match=r"cannot hold model\.overrides=.*rope_scaling.* --base"):
        export(run, out, adapter=True)
    base = shutil.copytree(original, tmp_path / "base")
    with pytest.raises(InputError, match=r"--base: .* does not describe the model that was trained"):
        export(run, out, adapter=True, base=str(base))
    with pytest.raises(InputError, match="--base: needs --adapter"):
        export(run, out, base=str(base))
    assert not out.exists()

    rope = json.loads((base / "config.json").read_text())["rope_parameters"]
    edit_json(base / "config.json", rope_parameters=rope | ROPE)
    export(run, out, adapter=True, base=str(base))
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


def test_a_longer_context_alone_does_not_require_another_base(tmp_path):
    run, original = stored_run("lora", tmp_path, max_position_embeddings=4096)
    export(run, tmp_path / "out", adapter=True)
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(original)


@pytest.mark.parametrize(
    "kind",
    [
        kind
        if kind in ("llama", "gemma3", "qwen3_5", "qwen3_5_moe")
        else pytest.param(kind, marks=pytest.mark.slow)
        for kind in tiny_models.KINDS
    ],
)
def test_the_manuals_lines_load_every_tensor_of_an_adapter(model_folder, tmp_path, monkeypatch, kind):
    """The factors are random, and not read from ranks' files. test_lora.py checks those of real ranks."""

    def random_factors(checkpoint, adapters, rank, dtype):
        shapes = (zip(adapter.names, adapter.shapes(rank), strict=True) for adapter in adapters)
        return {name: torch.randn(shape) for pair in shapes for name, shape in pair}

    monkeypatch.setattr(hf_export, "BlockReader", str)
    monkeypatch.setattr(hf_export, "read_lora_factors", random_factors)
    monkeypatch.chdir(tmp_path)
    checkpoint = tmp_path / "step_000001"
    shutil.copytree(model_folder(kind), checkpoint / "huggingface", ignore=shutil.ignore_patterns("model*"))
    config = {"model": {"path": str(model_folder(kind))}, "actor": {"lora_rank": 2}}
    (checkpoint / "state.json").write_text(json.dumps({"format_version": 3, "config": config}))
    export_checkpoint(checkpoint, Path("my-adapter"), 2**30, adapter=True, base=None)

    [lines] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(lines, names := {})
    loaded = [tensor for name, tensor in names["model"].named_parameters() if "lora_" in name]
    stored = load_file("my-adapter/adapter_model.safetensors").values()
    assert stored and sorted(t.flatten().tolist() for t in loaded) == sorted(
        t.flatten().tolist() for t in stored
    )
    assert names["model"].generate(input_ids=torch.tensor([[1, 5]]), max_new_tokens=1).shape == (1, 3)
