import random

import pytest
import torch
import torch.distributed as dist

from megarl.cluster.placement import place
from megarl.config import load_config
from megarl.sync import senders
from megarl.sync.broadcast_sync import SyncKindChooser
from megarl.sync.buckets import flatten, pack_buckets
from megarl.sync.colocated_sync import ColocatedSync


def test_buckets_are_bounded_and_a_large_tensor_goes_alone():
    sizes = {"a": 3, "b": 1, "c": 1, "d": 9, "e": 2}
    packed = list(pack_buckets(((name, torch.full((n, 1), float(n))) for name, n in sizes.items()), limit=16))
    assert ["".join(bucket) for bucket in packed] == ["ab", "c", "d", "e"]
    manifest, flat = flatten(packed[0])
    assert manifest == {"names": ["a", "b"], "dtypes": ["float32"] * 2, "shapes": [[3, 1], [1, 1]]}
    assert flat.view(torch.float32).tolist() == [3, 3, 3, 1]


def test_tensors_that_sglang_fuses_share_a_bucket_and_none_is_lost():
    order = [
        "0.q_a_proj.weight",
        "0.q_b_proj.weight",
        "1.kv_a_proj_with_mqa.weight",
        "0.kv_a_proj_with_mqa.weight",
    ]
    names = [f"layers.{name}" for name in order]
    packed = [list(bucket) for bucket in pack_buckets(((name, torch.ones(4)) for name in names), limit=1)]
    assert packed == [[names[1]], [names[0], names[3]], [names[2]]]


def test_each_tensor_of_a_message_starts_at_a_multiple_of_its_elements_size():
    dtypes = {"a": torch.float8_e4m3fn, "b": torch.bfloat16, "c": torch.float32}
    manifest, flat = flatten({name: torch.ones(3, 3).to(dtype).T for name, dtype in dtypes.items()})
    parts = flat.split([9 * dtypes[name].itemsize for name in manifest["names"]])
    for name, part in zip(manifest["names"], parts, strict=True):
        assert part.view(dtypes[name]).float().tolist() == [1] * 9


class SharedGpu:
    """Plays the actor and the engines, and records what is in memory together."""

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


def kinds_chosen(mode, seconds, syncs):
    """Returns a letter for each sync's kind. `seconds(kind, sync)` scripts how long that sync takes."""
    chooser, kinds = SyncKindChooser(mode), ""
    for sync in range(syncs):
        kind = chooser.next
        chooser.record(kind, seconds(kind, sync))
        kinds += kind[0]
    return kinds


@pytest.mark.parametrize(("faster", "slower"), [("full", "delta"), ("delta", "full")])
def test_auto_takes_the_faster_kind_despite_warm_up_and_noise(faster, slower):
    noise = random.Random(0)

    def seconds(kind, sync):
        return (2 if kind == faster else 3) + noise.random() / 2 + 60 * (sync in (0, 2, 17))

    assert kinds_chosen("auto", seconds, 110) == "ffdd" + faster[0] * 96 + slower[0] * 2 + faster[0] * 8
    assert kinds_chosen(slower, seconds, 110) == slower[0] * 110


def test_auto_follows_deltas_that_get_slower_and_then_faster_again():
    def seconds(kind, sync):
        return 5 if kind == "full" else 9 if 10 <= sync < 50 else 1

    assert kinds_chosen("auto", seconds, 120) == "ff" + "d" * 10 + "f" * 88 + "d" * 20
