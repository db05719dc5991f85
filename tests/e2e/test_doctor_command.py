"""The doctor's real checks, on a CPU."""

import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from megarl.cli.main import app
from tests.support.transformer_engine_on_cpu import INSTALLED_AT
from tests.support.workers import ROOT

pytestmark = pytest.mark.workers


@pytest.mark.slow
def test_the_checks_pass_on_a_cpu(tmp_path):
    """`colocated` is left out: it differs from `nccl` in one setting, which test_commands.py covers."""
    names = ["attention", "sinks", "ipc", "nccl"]
    if shutil.which("nvcc"):
        names.insert(0, "toolchain")
    command = [sys.executable, "-m", "megarl", "doctor", *(f"--only={name}" for name in names)]
    result = subprocess.run([*command, f"run.dir={tmp_path}"], capture_output=True, text=True)
    verdicts = [line.split()[:2] for line in result.stdout.splitlines()]
    assert verdicts == [["ok", f"{name}:"] for name in names], result.stdout + result.stderr
    assert result.returncode == 0


def test_without_a_gpu_the_nodes_are_checked_and_the_rest_is_skipped(ray):
    lines = CliRunner().invoke(app, ["doctor"]).output.splitlines()
    assert lines[3].startswith("ok") and "sandbox" in lines[3], lines
    assert lines[4].startswith("ok      all-reduce: 2 ranks over gloo"), lines
    assert {line.split()[0] for line in lines[5:]} == {"skipped"}


@pytest.mark.skipif(not INSTALLED_AT.exists(), reason="`make test` installs Transformer Engine")
@pytest.mark.parametrize(
    ("names", "verdicts"),
    [
        ("transformer_engine cudnn_attention apex cpu_adam adam_that_never_steps", "ok ok ok ok FAILED"),
        pytest.param("deepep", "ok", marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_the_checks_of_optional_libraries_run_with_torch_in_place_of_their_kernels(tmp_path, names, verdicts):
    command = [sys.executable, "-m", "tests.support.doctor_without_kernels", tmp_path, *names.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    print(result.stdout)
    assert [line.split()[0] for line in result.stdout.splitlines()] == verdicts.split(), result.stderr
