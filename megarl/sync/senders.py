"""A trainer rank's part in a weight sync: one bucket is sent while the next is gathered."""

import base64
import pickle
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.sync.buckets import Manifest, flatten
from megarl.training.device import backend, device, synchronize


class BroadcastSender:
    """For engines on devices of their own. One rank of each pipeline stage has one."""

    def __init__(self, store: dist.Store, name: str, world_size: int, timeout: float) -> None:
        from sglang.srt.utils.common import init_custom_process_group

        # Joining and broadcasting block until the engines do the same, which the controller tells them
        # to do only when this rank has answered. So both happen on a thread.
        own_device = device()
        select_device = torch.get_device_module(own_device).set_device
        self._thread = ThreadPoolExecutor(1, initializer=select_device, initargs=(own_device,))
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
        while len(self._sending) > 1:
            self._sending.popleft().result()
        if bucket is None:
            return []
        manifest, flat = flatten(bucket)
        synchronize()
        self._sending.append(self._thread.submit(self._broadcast, flat))
        return [manifest]

    def finish(self) -> None:
        while self._sending:
            self._sending.popleft().result()

    def _broadcast(self, flat: Tensor) -> None:
        dist.broadcast(flat, group=self._group.result(), group_src=0)
        synchronize()


class HandleSender:
    """For engines on the trainer's own GPUs, where NCCL refuses a second rank. Every rank has one.

    Each rank gets every stage's bucket onto its GPU and gives the engine rank there a CUDA IPC handle.
    Where there is no engine it makes none: torch keeps a tensor until its handle has been opened and closed.
    """

    def __init__(self, pipeline: dist.ProcessGroup, *, has_engine: bool) -> None:
        self._pipeline, self._has_engine = pipeline, has_engine
        self._lent: deque[list[Tensor]] = deque(maxlen=2)  # the engines read these until two rounds later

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
                dist.broadcast(flat, group=self._pipeline, group_src=stage)
                synchronize()
                if self._has_engine:
                    self._lent[-1].append(flat)
                    handles.append(make_handle(entry[0], flat))
        return handles

    def finish(self) -> None:
        self._lent.clear()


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
        # Megatron swaps torch's storage loader for its own, whose name SGLang refuses to unpickle.
        loader = torch.storage._load_from_bytes
        loader.__module__, loader.__qualname__ = "torch.storage", "_load_from_bytes"
        return base64.b64encode(pickle.dumps(message)).decode()
    monkey_patch_torch_reductions()  # SGLang's form of a handle, which names the GPU by its UUID
    return MultiprocessingSerializer.serialize(message, output_str=True)
