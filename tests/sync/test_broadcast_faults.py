"""Real ranks, and scripted engines that join their group but never receive, so that a broadcast blocks."""

import os
import signal
from functools import partial

import pytest
import torch.distributed as dist

from megarl.errors import RunError, WorkerLost
from megarl.sync.broadcast_sync import BroadcastSync
from tests.support.scripted_engines import scripted_engines
from tests.support.workers import ROOT, CallByNameGroup
from tests.training.test_checkpoints import save

pytestmark = pytest.mark.workers

UPDATE = "update_weights_from_distributed"


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def join(server, body):
        store, name = dist.TCPStore(body["master_address"], body["master_port"]), body["group_name"]
        for prefix in (name, f"{name}/", "cpu/"):  # as torch nests them
            store = dist.PrefixStore(prefix, store)
        server.group = dist.ProcessGroupGloo(store, body["rank_offset"], body["world_size"])

    with scripted_engines(2, "cluster.timeout=100") as (engines, servers):
        for server in servers:
            server.script["init_weights_update_group"] = partial(join, server)
        yield engines, servers
    for server in servers:
        server.group = None


@pytest.mark.parametrize("waiting_for", ["an engine", "the sender"])
def test_after_an_engine_dies_in_a_sync_the_ranks_can_save(
    ranks, scripted, model_folder, tmp_path, waiting_for
):
    engines, (healthy, faulty) = scripted
    actor = ranks.start(model_folder("llama"), "rollout.sync_bucket_mb=0.001", "actor.tp=2")
    sync = BroadcastSync(actor.workers, engines, None, 1)
    groups = actor.workers.call("process_groups")
    sync.connect()

    def answer_and_die_later(body):
        """On a GPU, an engine answers once the broadcast is queued. The sender holds two buckets at most."""
        faulty.is_dead = len(faulty.posted(UPDATE)) == 2
        return 200, ""

    if waiting_for == "an engine":
        healthy.script[UPDATE], faulty.script[UPDATE] = healthy.block, faulty.die
    else:
        faulty.script[UPDATE] = answer_and_die_later
    with pytest.raises(WorkerLost, match=faulty.url):
        sync.update_weights(1)
    save(actor, tmp_path / "actor")
    assert (tmp_path / "actor" / ".metadata").exists()
    assert actor.workers.call_one(0, "broadcasts_on_own_stream")  # that broadcast is still blocked
    actor.workers.call("wait_until_closed")
    assert actor.workers.call("process_groups") == groups


@pytest.mark.parametrize("engines_block", [True, False])
def test_a_broken_link_ends_the_sync_though_no_process_has_died(ranks, scripted, model_folder, engines_block):
    engines, servers = scripted
    sync = BroadcastSync(ranks.start(model_folder("llama")).workers, engines, None, 1)
    sync.connect()
    for server in servers:
        server.group = None
        if engines_block:
            server.script[UPDATE] = server.block
    with pytest.raises(WorkerLost, match="the weights of actor rank 0 did not reach the engines"):
        sync.update_weights(1)


@pytest.mark.parametrize("engine_does", ["block", "refuse"])
def test_a_rank_that_dies_in_a_sync_is_blamed_and_not_the_engine(ray, scripted, tmp_path, engine_does):
    """The ranks' buckets are scripted too."""
    engines, servers = scripted
    spec = {"runtime_env": {"env_vars": {"PYTHONPATH": str(ROOT)}}}
    group = CallByNameGroup("actor", [spec] * 2, tmp_path, timeout=60)
    group.build_all("tests.support.failing_worker:FailingWorker")
    pids = group.call("pid")
    sync = BroadcastSync(group, engines, None, 1)

    def deliver(messages, options):
        engines.post_each(UPDATE, [{}] * 2, sync._check_ranks)

    def kill_and_deliver(messages, options):
        os.kill(pids[1], signal.SIGKILL)
        deliver(messages, options)

    for server in servers:
        server.script[UPDATE] = lambda body: (400, "no")
    with pytest.raises(RunError, match="refused"):
        sync._send_buckets("pid", deliver, "any")
    if engine_does == "block":
        for server in servers:
            server.script[UPDATE] = server.block
        # Else the death would be found after a timeout as well.
        group.check_alive = lambda: None
    with pytest.raises(WorkerLost, match="actor rank 1 died"):
        sync._send_buckets("pid", kill_and_deliver, "any")
    group.stop()
