"""How the controller waits for engines. They are scripted, and one that blocks never answers by itself."""

import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest

from megarl.engines import concurrent_calls
from megarl.errors import InputError, RunError, WorkerLost
from megarl.sync.broadcast_sync import BroadcastSync
from tests.support.scripted_engines import scripted_engines

UPDATE = "update_weights_from_distributed"


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(concurrent_calls, "CHECK_SECONDS", 0.02)
    with scripted_engines(3, "cluster={timeout: 60, engine_timeout: 2}") as scripted:
        yield scripted


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (None, WorkerLost),
        ((400, "Failed to receive weights: NCCL error: remote process exited"), WorkerLost),
        ((400, "Failed to receive weights: CUDA out of memory"), RunError),
        ((400, "Failed to update parameter online"), RunError),
    ],
)
def test_one_failing_engine_ends_the_wait_for_those_that_block(scripted, reply, kind):
    engines, (*healthy, faulty) = scripted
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
def test_a_failure_that_breaks_no_connection_ends_the_wait_too(scripted, fault, tmp_path):
    engines, servers = scripted
    for server in servers:
        server.script[UPDATE] = server.block
    check_senders = mock.Mock()
    if fault == "a sender":
        check_senders.side_effect = [None, WorkerLost(message := "actor rank 4 died")]
    elif fault == "a frozen engine":
        servers[2].script["model_info"] = servers[2].block
        message = f"{servers[2].url} did not answer /model_info"
    else:
        engines._processes._names = {1: ["engine-1", "engine-1-node1"]}
        engines._nodes.logs = tmp_path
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

    def restore_sigint():  # a shell starts a background job with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], preexec_fn=restore_sigint, **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()


@pytest.fixture
def sync(scripted):
    """A sync from two pipeline stages, whose ranks and stores are mocks."""
    actor = mock.MagicMock(**{"__len__.return_value": 2, "call_one.return_value": ("127.0.0.1", 1, "nccl")})
    actor.ready.return_value = actor.wait.return_value = []
    with mock.patch("torch.distributed.TCPStore", side_effect=lambda *args, **kwargs: mock.Mock()):
        sync = BroadcastSync(actor, scripted[0], None, stages=2)
        sync.connect()
        yield sync


def test_a_restart_destroys_the_old_groups_and_also_replaces_an_engine_that_hangs_there(scripted, sync):
    engines, (healthy, lost, hanging) = scripted
    hanging.script["destroy_weights_update_group"] = hanging.block
    old, engines.replace = list(sync._groups.values()), mock.Mock()
    engines.kill = lambda indices: healthy.requests.append(("killed", indices))
    sync._restart_engines([1])
    assert [request for request in healthy.requests if request[0].startswith(("killed", "destroy"))] == [
        ("killed", [1]),
        *(("destroy_weights_update_group", {"group_name": group.name}) for group in old),
    ]
    assert not lost.posted("destroy_weights_update_group")
    engines.replace.assert_called_once_with([1, 2])
    assert len(old) == len(sync._groups) == 2
    assert all(group.store.set.called for group in old)
    assert not any(group.store.set.called for group in sync._groups.values())


def test_external_servers_are_released_after_a_broken_sync_and_cannot_be_evaluated(scripted, sync, caplog):
    engines, (stuck, *others) = scripted
    others[0].script["end_weight_update"] = lambda body: (400, "no")
    sync._send_buckets = mock.Mock()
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
