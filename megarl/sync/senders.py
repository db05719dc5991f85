"""A trainer rank's part in a weight sync: one bucket is sent while the next is gathered."""

import base64
import json
import pickle
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.sync.buckets import Manifest, flatten
from megarl.sync.deltas import encode, mismatched, tally
from megarl.training.device import backend, device, synchronize


@dataclass
class Receipt:
    """Of what one rank sent in one sync."""

    size: int = 0  # in bytes
    mismatched: list[str] = field(default_factory=list)  # tensors that the engines hold otherwise than we do


class BroadcastSender:
    """For engines on devices of their own. One rank of each pipeline stage has one."""

    def __init__(self, store: dist.Store, name: str, world_size: int, timeout: float) -> None:
        from sglang.srt.utils.common import init_custom_process_group

        # Joining and broadcasting block until the engines do the same, which the controller tells them
        # to do only when this rank has answered. So both happen on a thread.
        own_device = device()
        select_device = torch.get_device_module(own_device).set_device
        self._thread = ThreadPoolExecutor(1, initializer=select_device, initargs=(own_device,))
        self._name, self._receipt = name, Receipt()
        self._sending: deque[Future[None]] = deque()
        self._group = self._thread.submit(
            init_custom_process_group,
            backend(),
            store=dist.PrefixStore(name, store),
            world_size=world_size,
            rank=0,
            group_name=name,
            timeout=timedelta(seconds=timeout),
        )

    def send(self, bucket: dict[str, Tensor] | None) -> list[Manifest]:
        if bucket is None:
            return []
        self._wait(leave=1)
        manifest, flat = flatten(bucket)
        synchronize()
        self._sending.append(self._thread.submit(self._broadcast, flat))
        return [manifest]

    def send_delta(self, bucket: dict[str, Tensor], changed: dict[str, Tensor]) -> str:
        """Returns the request that makes an engine's ranks call `megarl.sync.loader.load_delta`."""
        self._wait(leave=1)
        entries, parts = zip(*(encode(name, bucket[name], changed[name]) for name in bucket), strict=True)
        flat = torch.cat(parts)
        expected = tally(bucket)
        synchronize()
        self._sending.append(self._thread.submit(self._deliver_delta, flat, expected))
        header = {"group": self._name, "entries": [asdict(entry) for entry in entries]}
        # SGLang hands a loader nothing but named tensors, so the header is the name of a token one.
        return _serialize_on_cpu([(json.dumps(header), torch.zeros(1))])

    def finish(self) -> Receipt:
        self._wait(leave=0)
        receipt, self._receipt = self._receipt, Receipt()
        return receipt

    def _wait(self, *, leave: int) -> None:
        while len(self._sending) > leave:
            self._sending.popleft().result()

    def _deliver_delta(self, flat: Tensor, expected: dict[str, list[int]]) -> None:
        self._broadcast(flat)
        tallies = torch.zeros(len(expected), 2, dtype=torch.int64, device=flat.device)
        dist.all_reduce(tallies, group=self._group.result())
        self._receipt.mismatched += mismatched(expected, tallies.tolist())

    def _broadcast(self, flat: Tensor) -> None:
        dist.broadcast(flat, group=self._group.result(), group_src=0)
        synchronize()
        self._receipt.size += len(flat)


class HandleSender:
    """For engines on the trainer's own GPUs, where NCCL refuses a second rank. Every rank has one.

    Each rank gets every stage's bucket onto its GPU and gives the engine rank there a CUDA IPC handle.
    Where there is no engine it makes none: torch keeps a tensor until its handle has been opened and closed.
    """

    def __init__(self, pipeline: dist.ProcessGroup, *, has_engine: bool) -> None:
        self._pipeline, self._has_engine = pipeline, has_engine
        self._lent: deque[list[Tensor]] = deque(maxlen=2)  # the engines read these until two rounds later
        self._receipt = Receipt()

    def send(self, bucket: dict[str, Tensor] | None) -> list[str]:
        own_manifest, own = flatten(bucket) if bucket else (None, None)
        stages: list[Any] = [None] * self._pipeline.size()
        dist.all_gather_object(stages, None if own is None else (own_manifest, len(own)), self._pipeline)
        self._lent.append([])
        handles = []
        for stage, entry in enumerate(stages):
            if entry:
                flat = shareable_buffer(entry[1])
                if own is not None and stage == self._pipeline.rank():
                    flat.copy_(own)
                    self._receipt.size += len(own)
                dist.broadcast(flat, group=self._pipeline, group_src=stage)
                synchronize()
                if self._has_engine:
                    self._lent[-1].append(flat)
                    handles.append(make_handle(entry[0], flat))
        return handles

    def finish(self) -> Receipt:
        self._lent.clear()
        receipt, self._receipt = self._receipt, Receipt()
        return receipt


def shareable_buffer(size: int) -> Tensor:
    """Bytes outside expandable segments: opening those needs a right to trace, which containers lack."""
    settings = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device())
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def make_handle(manifest: Manifest, flat: Tensor) -> str:
    from sglang.srt.utils.common import MultiprocessingSerializer
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    metadata = FlattenedTensorBucket.empty(**manifest, device="meta").get_metadata()
    message = {"flattened_tensor": flat, "metadata": metadata}
    if not flat.is_cuda:  # no handle crosses unrelated processes on a CPU, so the bytes go instead
        return _serialize_on_cpu(message)
    monkey_patch_torch_reductions()  # SGLang's form of a handle, which names the GPU by its UUID
    return MultiprocessingSerializer.serialize(message, output_str=True)


def _serialize_on_cpu(message: object) -> str:
    # Megatron swaps torch's storage loader for its own, whose name SGLang refuses to unpickle.
    loader = torch.storage._load_from_bytes
    loader.__module__, loader.__qualname__ = "torch.storage", "_load_from_bytes"
    return base64.b64encode(pickle.dumps(message)).decode()
