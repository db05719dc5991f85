"""What the controller says when a worker fails."""

import os
import signal
import subprocess
import sys

import pytest

from megarl.cluster.runtime import object_store_bytes
from megarl.errors import RunError
from tests.support.workers import ROOT, CallByNameGroup, launched_engines

pytestmark = pytest.mark.workers


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "failed: ValueError: bad luck"),
        ("die", "died"),
        ("freeze", "did not answer within cluster.timeout"),
    ],
)
def test_the_failing_rank_is_named_with_its_last_log_lines(ray, tmp_path, how, message):
    spec = {"runtime_env": {"env_vars": {"PYTHONPATH": str(ROOT)}}}
    group = CallByNameGroup("critic", [spec] * 2, tmp_path, timeout=60)
    group.build_all("tests.support.failing_worker:FailingWorker")
    pids, group._timeout = group.call("pid"), 4
    with pytest.raises(RunError, match=f"critic rank 1 {message}(.|\n)*about to {how}"):
        group.wait([group.submit(0, "act", "wait"), group.submit(1, "act", how)])
    if how == "freeze":
        os.kill(pids[1], signal.SIGKILL)
    group.stop()


def test_a_worker_restores_home_and_raises_its_open_file_limit(tmp_path):
    script = """
import os, resource
from megarl.cluster.worker_group import _prepare_process
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
_prepare_process()
print(os.environ["HOME"], *resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert "export MEGARL_HOME=$HOME" in (ROOT / "docker" / "node.sh").read_text()
    env = os.environ | {"MEGARL_HOME": str(tmp_path)}
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
        == f"{tmp_path} 1000 1000\n"
    )


@pytest.mark.parametrize(
    ("memory_gib", "shared_gib", "in_shared_memory"),
    [(2048, 32, True), (16, 1024, True), (2048, 1 / 16, False)],
)
def test_ray_accepts_the_object_store(ray, monkeypatch, tmp_path, memory_gib, shared_gib, in_shared_memory):
    from ray._private.services import determine_plasma_store_config

    memory, shared = memory_gib * 2**30, int(shared_gib * 2**30)
    monkeypatch.setattr("ray._common.utils.get_system_memory", lambda: memory)
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: shared)
    folder, *_ = determine_plasma_store_config(object_store_bytes(memory, shared), str(tmp_path))
    assert (folder == "/dev/shm") == in_shared_memory


def test_an_engine_that_cannot_start_is_reported_with_its_log(ray, model_folder, tmp_path):
    expected = pytest.raises(RunError, match=r"engine-0 exited with status 2(.|\n)*--no-such-option")
    with expected, launched_engines(model_folder("llama"), tmp_path, "rollout.sglang.no_such_option=1"):
        pass
