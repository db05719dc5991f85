"""Exports of stored runs, which need no rank."""

import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest

from megarl.controller.runs import export
from megarl.errors import InputError
from tests.support.model_files import edit_json

RELEASE = Path(__file__).parents[1] / "releases" / "58f637b"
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
