"""What the controller says when a worker fails."""

import os
import signal

import pytest

from megarl.cluster.workers import WorkerGroup
from megarl.errors import RunError
from tests.workers.conftest import ROOT, launched_engines


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "failed: ValueError: bad luck"),
        ("die", "died"),
        ("freeze", "did not answer within cluster.timeout"),
    ],
)
def test_the_guilty_rank_is_named_with_its_last_lines(ray, tmp_path, how, message):
    spec = {"runtime_env": {"env_vars": {"PYTHONPATH": str(ROOT)}}}
    group = WorkerGroup("critic", [spec] * 2, tmp_path, timeout=60)
    group.call("tests.workers.saboteur:Saboteur")
    pids, group._timeout = group.call("pid"), 4
    with pytest.raises(RunError, match=f"critic rank 1 {message}(.|\n)*about to {how}"):
        group.wait(group.submit("act", {0: ("wait",), 1: (how,)}))
    if how == "freeze":
        os.kill(pids[1], signal.SIGKILL)
    group.stop()


def test_an_engine_that_cannot_start_is_reported_with_its_own_words(ray, model_folder, tmp_path):
    expected = pytest.raises(RunError, match=r"engine-0 exited with status 2(.|\n)*--no-such-option")
    with expected, launched_engines(model_folder("llama"), tmp_path, "rollout.sglang.no_such_option=1"):
        pass
