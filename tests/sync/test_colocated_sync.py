"""The colocated sync, with a scripted actor and scripted engines."""

import torch
import torch.distributed as dist

from megarl.cluster.placement import place
from megarl.config import load_config
from megarl.sync import senders
from megarl.sync.colocated_sync import ColocatedSync


class SharedGpu:
    """Stands in for both the actor and the engines, and records what is in memory at the same time."""

    def __init__(self):
        self.resident, self.history, self.delivered = {"weights", "kv_cache", "cuda_graph"}, [], []
        self.rounds = iter(
            [[[f"rank{rank}"] for rank in range(4)], [[]] * 4, [senders.SendResult(bytes_sent=10)] * 4]
        )
        self.is_generating = True

    def __len__(self):
        return 4

    def find_dead(self):
        return []

    def check_responsive(self):
        pass

    def abort_and_pause(self):
        self.is_generating = False

    def post(self, path, tags=()):
        assert not self.is_generating
        self.is_generating = path == "continue_generation"
        self.resident = self.resident - set(tags) if path.startswith("release") else self.resident | set(tags)
        self.history.append(set(self.resident))

    def call(self, method, weights=False):
        if method.__name__ == "wake":
            self.resident |= {"actor", "optimizer"}
        if method.__name__ == "offload":
            self.resident -= {"optimizer", "actor"} if weights else {"optimizer"}
        self.history.append(set(self.resident))

    def post_each(self, path, bodies, check_peers):
        self.delivered.append((set(self.resident), [body["serialized_named_tensors"] for body in bodies]))

    def submit_all(self, method):
        return next(self.rounds)

    def wait(self, messages, while_waiting=None):
        return messages


def test_only_ranks_that_share_a_gpu_with_an_engine_make_handles(monkeypatch):
    """A handle that nobody opens would keep its bucket on the GPU for good."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    gpu, made = SharedGpu(), []
    gpu.submit = lambda rank, method, has_engine: made.append(has_engine)
    config = load_config(None, ["cluster.colocate=true", "rollout.engines=1", "rollout.tp=2"])
    ColocatedSync(gpu, gpu, place(config, 8), stages=1).connect()
    assert made == [rank < 2 for rank in range(8)]
    made.clear()

    monkeypatch.setattr(senders, "make_handle", lambda manifest, flat: made.append(flat) or "handle")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for has_engine, handles in ((False, []), (True, ["handle"])):
            sender = senders.HandleSender(dist.group.WORLD, has_engine=has_engine)
            assert sender.send({"a": torch.ones(2)}) == handles
            assert [flat.view(torch.float32).tolist() for flat in made] == [[1, 1]] * len(handles)
    finally:
        dist.destroy_process_group()


def test_only_shared_buffers_are_outside_expandable_segments(monkeypatch):
    read, write = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings
    before = read()
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: read())
    write("expandable_segments:True,max_split_size_mb:64")
    try:
        assert senders.shareable_buffer(8) == "expandable_segments:False"
        assert read() == "expandable_segments:True,max_split_size_mb:64"
    finally:
        write("expandable_segments:False")
        write(before)


def test_colocated_roles_take_turns_and_each_engine_rank_gets_its_own_gpus_handle():
    gpu = SharedGpu()
    config = load_config(None, ["cluster.colocate=true", "rollout.engines=2", "rollout.tp=2"])
    sync = ColocatedSync(gpu, gpu, place(config, 4), stages=1)
    sync.release_engine_memory()
    assert gpu.resident == {"actor", "optimizer"}
    sync.update_weights(1, changed=False)
    assert gpu.delivered == [({"actor", "weights"}, [["rank0", "rank1"], ["rank2", "rank3"]])]
    assert gpu.resident == {"weights", "kv_cache", "cuda_graph"} and gpu.is_generating
    assert sync.bytes_sent == 10  # every rank of a stage hands over the same weights
    for resident in gpu.history:
        assert not {"optimizer", "weights"} <= resident and not {"actor", "kv_cache"} <= resident
