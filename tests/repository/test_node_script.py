"""Tests docker/node.sh, with scripts for `ray` and `megarl`. e2e/test_two_nodes.py uses the real ones."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "docker" / "node.sh"
PROGRAMS = {
    "ray": 'env >"$SEEN"; echo "FILES=$(ulimit -n)" >>"$SEEN"; echo "Ray runtime started"; exec sleep 60',
    "megarl": 'echo "$@"',
    "uname": 'echo "$NODE"',
}
KERNEL_CACHES = ("SGLANG_CACHE_DIR", "SGLANG_JIT_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR")


@pytest.fixture
def env(tmp_path):
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    return {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "SEEN": str(tmp_path / "seen"),
        "NODE": "node1",
        "RAY_AUTH_TOKEN": "secret",
        "MEGARL_HEAD": "127.0.0.1",
    }


def run_head(env):
    """Returns the finished process, and the environment that Ray got."""
    command = ["bash", "-c", 'ulimit -S -n 256; exec "$0" head megarl train', SCRIPT]
    result = subprocess.run(command, env=env, text=True, capture_output=True, check=True)
    return result, dict(line.split("=", 1) for line in Path(env["SEEN"]).read_text().splitlines())


def test_ray_gets_the_highest_file_limit_and_caches_outside_its_temporary_home(env, tmp_path):
    result, seen = run_head(env)
    assert result.stderr.startswith("doctor --quick ") and result.stdout == "train\n"
    assert int(seen["FILES"]) == resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert seen["MEGARL_HOME"] == str(tmp_path) and not Path(seen["HOME"]).exists()
    for name in KERNEL_CACHES:
        assert Path(seen[name]).is_relative_to(tmp_path / ".cache")


def test_nodes_with_one_home_share_their_models_but_not_their_kernel_caches(env):
    first, second = (run_head(env | {"NODE": node, "CUDA_CACHE_PATH": "/mine"})[1] for node in ("a", "b"))
    assert all(first[name] != second[name] for name in KERNEL_CACHES)
    assert first["XDG_CACHE_HOME"] == second["XDG_CACHE_HOME"] and first["CUDA_CACHE_PATH"] == "/mine"


@pytest.mark.parametrize(("variables", "status"), [({}, 143), ({"MEGARL_IGNORE_USR1": "1"}, 0)])
def test_slurms_warning_stops_the_command_unless_it_is_to_be_ignored(env, variables, status):
    command = [SCRIPT, "head", "sh", "-c", "sleep 0.2; echo started; exec sleep 2"]
    with subprocess.Popen(command, env=env | variables, stdout=subprocess.PIPE) as node:
        assert node.stdout.readline() == b"started\n"
        node.send_signal(signal.SIGUSR1)
        assert node.wait(60) == status
