"""How the controller waits for engines. They are scripted, and one that blocks never answers by itself."""

import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest

from megarl.engines import concurrent_calls
from megarl.errors import InputError, RunError, WorkerLost
from megarl.sync.weight_sync import WeightSync
from tests.support.scripted_engines import scripted_engines

UPDATE = "update_weights_from_distributed"


@pytest.fixture
def fleet(monkeypatch):
    monkeypatch.setattr(concurrent_calls, "CHECK_SECONDS", 0.02)
    with scripted_engines(3, "cluster={timeout: 60, engine_timeout: 2}") as fleet:
        yield fleet


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (None, WorkerLost),
        ((400, "Failed to receive weights: NCCL error: remote process exited"), WorkerLost),
        ((400, "Failed to receive weights: CUDA out of memory"), RunError),
        ((400, "Failed to update parameter online"), RunError),
    ],
)
def test_the_last_engine_to_be_asked_ends_the_wait_for_the_others(fleet, reply, kind):
    engines, (*healthy, faulty) = fleet
    for server in healthy:
        server.script[UPDATE] = server.block
    faulty.script[UPDATE] = (lambda body: reply) if reply else faulty.die
    before = set(threading.enumerate())
    with pytest.raises(RunError, match=f"{faulty.url} (did not answer|refused)") as failure:
        engines.post(UPDATE)
    assert failure.type is kind
    left_behind = set(threading.enumerate()) - before
    assert left_behind and all(thread.daemon for thread in left_behind)


@pytest.mark.parametrize("fault", ["an engine's second node", "a frozen engine", "a sender"])
def test_a_loss_that_breaks_no_connection_ends_the_wait_too(fleet, fault, tmp_path):
    engines, servers = fleet
    for server in servers:
        server.script[UPDATE] = server.block
    check_senders = mock.Mock()
    if fault == "a sender":
        check_senders.side_effect = [None, WorkerLost(message := "actor rank 4 died")]
    elif fault == "a frozen engine":
        servers[2].script["model_info"] = servers[2].block
        message = f"{servers[2].url} did not answer /model_info"
    else:
        engines._processes, engines._nodes.logs = {1: ["engine-1", "engine-1-node1"]}, tmp_path
        engines._nodes.hosts.call.return_value = [{}, {"engine-1-node1": -9}]
        message = "engine-1-node1 exited with status -9"
    with pytest.raises(WorkerLost, match=message):
        engines.post_each(UPDATE, [{}] * 3, check_senders)


def test_ctrl_c_ends_a_process_whose_calls_are_blocked():
    program = """
import threading
from megarl.engines.concurrent_calls import call_concurrently
call_concurrently([threading.Event().wait, lambda: print(flush=True)])
"""

    def heed_interrupts():  # a shell starts a background job with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], preexec_fn=heed_interrupts, **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


@pytest.fixture
def sync(fleet):
    """Of two pipeline stages, whose ranks and stores are mocks."""
    actor = mock.MagicMock(**{"__len__.return_value": 2, "call_one.return_value": ("127.0.0.1", 1, "nccl")})
    actor.ready.return_value = actor.wait.return_value = []
    with mock.patch("torch.distributed.TCPStore", side_effect=lambda *args, **kwargs: mock.Mock()):
        sync = WeightSync(actor, fleet[0], None, stages=2)
        sync.connect()
        yield sync


def test_a_replacement_destroys_the_old_groups_and_takes_along_an_engine_that_hangs_in_that(fleet, sync):
    engines, (healthy, lost, hanging) = fleet
    hanging.script["destroy_weights_update_group"] = hanging.block
    old, engines.replace = list(sync._groups.values()), mock.Mock()
    engines.kill = lambda indices: healthy.requests.append(("killed", indices))
    sync._replace([1])
    assert [request for request in healthy.requests if request[0].startswith(("killed", "destroy"))] == [
        ("killed", [1]),
        *(("destroy_weights_update_group", {"group_name": group.name}) for group in old),
    ]
    assert not lost.posted("destroy_weights_update_group")
    engines.replace.assert_called_once_with([1, 2])
    assert len(old) == len(sync._groups) == 2
    assert all(group.store.set.called for group in old)
    assert not any(group.store.set.called for group in sync._groups.values())


def test_given_engines_are_released_after_a_broken_sync_and_refuse_to_be_evaluated(fleet, sync, caplog):
    engines, (stuck, *others) = fleet
    others[0].script["end_weight_update"] = lambda body: (400, "no")
    sync._send = mock.Mock()
    with pytest.raises(RunError, match="refused /end_weight_update"):
        sync.update_weights(1)
    stuck.script["end_weight_update"] = stuck.block
    sync.disconnect()
    assert f"{stuck.url} does not answer; restart it" in caplog.text
    for server in others:
        assert (
            server.posted("continue_generation") and len(server.posted("destroy_weights_update_group")) == 2
        )
    with pytest.raises(InputError, match=f"{others[0].url} holds a mix of two steps' weights"):
        engines.wait_until_ready()
