import contextlib
import math
import os
import pkgutil
import re
import resource
import types
from pathlib import Path

import psutil
import pytest
import torch
from typer.testing import CliRunner

from megarl.checks.doctor import (
    cluster_checks,
    colocation,
    gpu_checks,
    kernel_checks,
    probe,
    tiny_runs,
    toolchain,
)
from megarl.checks.doctor.child import in_new_processes
from megarl.checks.doctor.gpu_checks import CHECKS, Hardware, why_skipped
from megarl.checks.doctor.isolation import Check, run_in_subprocess
from megarl.checks.finding import Finding
from megarl.cli.main import app
from megarl.config import load_config
from megarl.errors import InputError, RunError, WorkerLost
from megarl.training.kernels import core_attention
from tests.support.command import survivors

ROOT = Path(__file__).parents[2]


def scripted(name, **fields):
    return Check(name, f"tests.support.scripted_checks:{name}", hint="rest", **fields)


@pytest.fixture(autouse=True)
def _prepare_child_processes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


@pytest.mark.parametrize(("role", "colour"), [("actor", "red"), ("rollout", "blue")])
def test_a_check_gets_the_config_and_its_roles_variables(tmp_path, role, colour):
    config = load_config(None, ["run.steps=7", "cluster.env.COLOUR=red", "rollout.env.COLOUR=blue"])
    finding = run_in_subprocess(scripted("passes", role=role), config, tmp_path, 60)
    assert finding == Finding("ok", "passes", f"colour {colour}, 7 steps")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("is_wrong", ["wrong result: output error 0.01, gradient error nan"]),
        ("raises", ["ModuleNotFoundError: No module named 'no_such_library'"]),
        ("crashes", ["crashed: Segmentation fault", "in crashes"]),
        ("quits", ["exited with status 0 and no result"]),
    ],
)
def test_a_check_that_fails_crashes_or_quits_is_reported_with_its_cause_and_hint(tmp_path, name, expected):
    (tmp_path / "answer.txt").write_text("left by an earlier check")
    text = str(run_in_subprocess(scripted(name), load_config(None, []), tmp_path, 60))
    assert text.startswith(f"FAILED  {name}: ") and text.endswith("hint: rest")
    assert [part for part in expected if part not in text] == []


def test_a_hang_is_located_and_leaves_no_process(tmp_path):
    finding = run_in_subprocess(scripted("hangs"), load_config(None, []), tmp_path, 6)
    assert finding.failed and "did not finish within 6 s" in finding.detail and "in hangs" in finding.detail
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not survivors([psutil.Process(int((tmp_path / "pid").read_text()))], 5)


@pytest.mark.parametrize(
    ("hardware", "named", "expected"),
    [
        (Hardware(0, (0, 0)), False, ""),
        (
            Hardware(0, (0, 0)),
            True,
            "toolchain logprobs attention sinks images sparse-attention ipc nccl colocated",
        ),
        (
            Hardware(1, (8, 0)),
            True,
            "toolchain logprobs attention sinks delta-net images sparse-attention transformer-engine "
            "cpu-adam ipc memory-saver colocated",
        ),
        (Hardware(8, (9, 0)), False, " ".join(check.name for check in CHECKS if check.name != "apex")),
    ],
)
def test_a_host_skips_the_checks_that_it_lacks_the_hardware_or_library_for(
    monkeypatch, hardware, named, expected
):
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None if name.startswith("fused") else name)
        run = [check.name for check in CHECKS if why_skipped(check, hardware, named=named) is None]
    assert run == expected.split()


def test_every_check_exists_and_is_documented():
    page = (ROOT / "docs" / "checks.md").read_text(encoding="utf-8")
    first_cells = " ".join(line.split("|")[1] for line in page.splitlines() if line.startswith("|"))
    for check in CHECKS:
        assert callable(pkgutil.resolve_name(check.function))
        assert f"`{check.name}`" in first_cells


@pytest.mark.parametrize(
    ("arguments", "subjects"),
    [
        ([], ["nodes:", "raises:", "passes:"]),
        (["--quick"], ["nodes:"]),
        (["cluster.address=auto"], ["nodes:"]),
        (["--only", "passes"], ["passes:"]),
    ],
)
def test_the_command_picks_its_checks_and_goes_on_after_a_failure(monkeypatch, tmp_path, arguments, subjects):
    monkeypatch.setattr(cluster_checks, "examine_cluster", lambda *_: [Finding("ok", "nodes", "scripted")])
    monkeypatch.setattr(gpu_checks, "find_hardware", lambda: Hardware(1, (9, 0)))
    monkeypatch.setattr(gpu_checks, "CHECKS", [scripted("raises"), scripted("passes")])
    result = CliRunner().invoke(app, ["doctor", f"run.dir={tmp_path}", "cluster.env.COLOUR=red", *arguments])
    assert [line.split()[1] for line in result.output.splitlines() if not line.startswith(" ")] == subjects
    assert str(result.exception) == ("these checks failed: raises" if "raises:" in subjects else "None")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "ncl"], "did you mean nccl?"),
        (["--only", "nccl", "--quick"], "cannot be combined with --quick"),
    ],
)
def test_an_unknown_check_or_conflicting_options_are_refused(arguments, message):
    error = CliRunner().invoke(app, ["doctor", *arguments]).exception
    assert isinstance(error, InputError) and message in str(error)


@pytest.mark.parametrize(
    ("recipe", "shapes"),
    [
        ("gpt-oss-120b-grpo", ["8 heads of 64, a window of 128, sinks", "8 heads of 64, sinks"]),
        ("deepseek-v3-grpo", ["16 heads of 192 and 128"]),
    ],
)
def test_attention_is_tried_with_the_shapes_of_a_recipe(monkeypatch, tmp_path, recipe, shapes):
    def in_this_process(check, config, folder, timeout):
        return Finding("ok", check.name, pkgutil.resolve_name(check.function)(config, folder))

    monkeypatch.setattr(gpu_checks, "run_in_subprocess", in_this_process)
    arguments = ["doctor", "--only=attention", f"--recipe=cluster/{recipe}", "actor.tp=8"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert re.findall(r"SDPA attention for (.*): output error", result.output) == shapes


def test_attention_that_forgets_its_sinks_fails(monkeypatch):
    right = core_attention.attention_by_run

    def forgetful(*heads, core, sinks):
        return right(*heads, core, sinks - 100)

    assert "sinks: output error" in kernel_checks.attention_with_sinks(None, None)
    monkeypatch.setattr(core_attention, "attention_by_run", forgetful)
    with pytest.raises(RunError, match="wrong result"):
        kernel_checks.attention_with_sinks(None, None)


def test_the_logprob_check_passes_a_right_kernel_and_fails_a_wrong_one(monkeypatch):
    assert "gradient error" in kernel_checks.logprob_head(None, None)
    right = kernel_checks.logprobs_and_entropy

    def without_entropy_gradient(*arguments, **options):
        logprobs, entropy = right(*arguments, **options)
        return logprobs, entropy.detach()

    monkeypatch.setattr(kernel_checks, "logprobs_and_entropy", without_entropy_gradient)
    with pytest.raises(RunError, match="wrong result"):
        kernel_checks.logprob_head(None, None)


@pytest.mark.parametrize(
    ("version", "gap", "message"), [(1, 1.5, "after a weight sync 1.5"), (0, 0.0, "could not be checked")]
)
def test_a_tiny_run_fails_if_the_weight_sync_was_wrong_or_never_happened(version, gap, message):
    steps = [{"rollout/logprob_gap": 0.0}, {"rollout/logprob_gap": gap, "rollout/weight_version": version}]
    with pytest.raises(RunError, match=message):
        tiny_runs.check_logprob_gaps(steps)


@pytest.mark.parametrize("freed", [0, 256])
def test_a_memory_saver_must_free_memory(monkeypatch, freed):
    """The saver and the GPU's free memory are scripted."""
    free = [2**30]
    saver = types.SimpleNamespace(
        configure_subprocess=contextlib.nullcontext,
        region=contextlib.nullcontext,
        pause=lambda tag: free.append(free[0] + freed * 2**20),
        resume=lambda tag: free.pop(),
    )
    monkeypatch.setattr(colocation, "_saver", lambda: saver)
    monkeypatch.setattr(colocation, "in_new_processes", lambda count, function: function(0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free[-1], 2**32))
    with contextlib.nullcontext() if freed else pytest.raises(RunError, match="freed 0 of 256 MiB"):
        assert colocation.memory_saver(None, None) == "pausing freed 256 of 256 MiB"


def test_a_missing_or_failing_tool_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    with pytest.raises(RunError, match="not find ninja, nvcc"):
        toolchain.compile_and_run(None, tmp_path)
    for tool in ("ninja", "nvcc"):
        (tmp_path / tool).write_text("#!/bin/sh\necho no host compiler; exit 1")
        (tmp_path / tool).chmod(0o755)
    with pytest.raises(RunError, match="ninja failed: no host compiler"):
        toolchain.compile_and_run(None, tmp_path)


def test_an_error_in_a_spawned_process_comes_back_as_its_last_line():
    with pytest.raises(RunError, match=r"^ValueError: math domain error$"):
        in_new_processes(1, math.log)  # of the rank, 0


def test_a_lost_rank_is_reported_as_a_failed_check(monkeypatch, tmp_path):
    def lose_a_rank():
        raise WorkerLost("doctor rank 1 died")

    nodes = types.SimpleNamespace(start=lose_a_rank, stop=lambda: None)
    monkeypatch.setattr(cluster_checks, "ray_session", contextlib.nullcontext)
    monkeypatch.setattr(cluster_checks, "gpu_counts", lambda: [0])
    monkeypatch.setattr(cluster_checks, "Nodes", lambda *_: nodes)
    (finding,) = cluster_checks.examine_cluster(load_config(None, []), tmp_path, 0)
    assert finding.failed and finding.detail == "doctor rank 1 died"


def test_gpus_that_torch_cannot_use_are_a_failure(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert "hint: install a driver" in str(probe.check_devices())
