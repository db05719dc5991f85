"""The command's own promises. The estimates are tested in tests/planning."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from megarl.cli.main import app
from megarl.errors import InputError


@pytest.fixture(autouse=True)
def _restore_visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # which `plan` sets and never restores


def test_the_json_keeps_its_keys():
    result = CliRunner().invoke(app, ["plan", "cluster/qwen3-8b-grpo", "--json"], catch_exceptions=False)
    assert list(json.loads(result.stdout)) == [
        *["parameters", "fits", "problems", "suggestions", "cluster", "roles", "host_memory"],
        *["data", "learning", "start", "adjusted", "not_streamed", "lora_sync", "rehearsed"],
    ]


@pytest.mark.parametrize("command", ["plan", "train", "eval"])
def test_an_unset_model_is_refused_without_asking_the_hub(command, monkeypatch, tmp_path):
    downloads = []
    monkeypatch.setattr("megarl.models.hub.download", lambda path, *_: downloads.append(path))
    result = CliRunner().invoke(app, [command, "cpu/demo", "model.path=null", f"run.dir={tmp_path}"])
    assert isinstance(result.exception, InputError) and "model.path: is required" in str(result.exception)
    assert downloads == []


def test_the_command_line_starts_without_importing_torch_or_ray():
    program = "import sys, megarl.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"torch", "ray", "transformers", "megarl.checks.plan"} & set(modules) == set()
