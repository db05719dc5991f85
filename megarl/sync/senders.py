"""A trainer rank's part in a weight sync: one bucket is sent while the next is gathered."""

import base64
import json
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.errors import RunError
from megarl.sync.buckets import Manifest, flatten
from megarl.sync.deltas import encode, mismatched
from megarl.training.device import backend, device, synchronize

# The controller sets this key in a sender's store to close its group. A Ray call could not do that: it would
# queue behind the very call that is stuck.
CLOSE_KEY = "megarl-close"
_POLL_SECONDS = 0.2


@dataclass
class Receipt:
    """Of what one rank sent in one sync."""

    size: int = 0  # in bytes
    mismatched: list[str] = field(default_factory=list)  # tensors that the engines hold otherwise than we do
    broken_link: str | None = None  # see `BroadcastSender.check`


class BroadcastSender:
    """For engines on devices of their own. One rank of each pipeline stage has one."""

    def __init__(self, store: dist.Store, name: str, world_size: int, timeout: float) -> None:
        from sglang.srt.utils.common import init_custom_process_group

        # Joining and broadcasting block until the engines do the same, which the controller tells them
        # to do only when this rank has answered. So both happen on a thread.
        own_device = device()
        self._accelerator = torch.get_device_module(own_device)
        self._thread = ThreadPoolExecutor(1, initializer=self._accelerator.set_device, initargs=(own_device,))
        # NCCL runs on the current stream. On the default one, the next bucket's gathers would wait for it.
        self._stream = self._accelerator.Stream()
        self._store, self._name = store, name
        self._size = 0  # in bytes, of what this sync has sent
        self._held: dict[str, list[int]] = {}  # the engines' tallies of the tensors of this sync's deltas
        self._sending: deque[Future[None]] = deque()
        self._broken_link: str | None = None
        self._closed: Future[None] = Future()
        self._group = self._thread.submit(
            init_custom_process_group,
            backend(),
            store=dist.PrefixStore(name, store),
            world_size=world_size,
            rank=0,
            group_name=name,
            timeout=timedelta(seconds=timeout),
        )
        self._watcher = threading.Thread(target=self._close_when_told, daemon=True)
        self._watcher.start()

    def send(self, bucket: dict[str, Tensor] | None) -> list[Manifest]:
        if bucket is None:
            return []
        self._wait(leave=1)
        manifest, flat = flatten(bucket)
        self._start(lambda: self._broadcast(flat))
        return [manifest]

    def send_delta(self, bucket: dict[str, Tensor]) -> str:
        """Returns the request that makes an engine's ranks call `megarl.sync.loader.load_delta`."""
        self._wait(leave=1)
        header, message = encode(bucket)
        self._start(lambda: self._exchange(message, header["manifest"]["names"]))
        # SGLang hands a loader nothing but named tensors, so the header is the name of a token one.
        return _serialize_on_cpu([(json.dumps({"group": self._name, "header": header}), torch.zeros(1))])

    def check(self) -> str | None:
        """The error of a broadcast that did not get through. The engines may still be waiting for it.

        It is returned and not raised, because the rank itself is healthy and can still save a checkpoint.
        """
        for future in self._sending:
            if future.done():
                future.result()
        return self._broken_link

    def finish(self, expected: dict[str, list[int]]) -> Receipt:
        """`expected` has the actor's own tallies of the tensors that went as deltas."""
        self._wait(leave=0)
        receipt = Receipt(self._size, mismatched(expected, self._held), self._broken_link)
        self._size, self._held = 0, {}
        return receipt

    def _start(self, transfer: Callable[[], None]) -> None:
        def run() -> None:
            if self._broken_link:
                return
            try:
                with self._accelerator.stream(self._stream):
                    transfer()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # gloo has no type of its own for a peer that is gone
                self._broken_link = f"{type(error).__name__}: {error}"

        synchronize()  # the other stream must not read the message before it is written
        self._sending.append(self._thread.submit(run))

    def _wait(self, *, leave: int) -> None:
        while len(self._sending) > leave:
            wait([self._sending[0], self._closed], return_when=FIRST_COMPLETED)
            if self._closed.done():
                raise RunError("the controller has given up on this weight sync")
            self._sending[0].result()  # one that has failed stays, for `check` to find
            self._sending.popleft()

    def _exchange(self, message: Tensor, names: list[str]) -> None:
        self._broadcast(message)
        tallies = message.new_zeros(len(names), 2, dtype=torch.int64)
        dist.all_reduce(tallies, group=self._group.result())
        self._held |= zip(names, tallies.tolist(), strict=True)

    def _broadcast(self, flat: Tensor) -> None:
        dist.broadcast(flat, group=self._group.result(), group_src=0)
        synchronize()  # before the bucket's memory goes back to the default stream
        self._size += len(flat)

    def _close_when_told(self) -> None:
        while not self._store.check([CLOSE_KEY]):
            time.sleep(_POLL_SECONDS)
        self._closed.set_result(None)
        self._thread.shutdown(wait=False, cancel_futures=True)
        if not self._group.cancelled() and not self._group.exception():
            # Unlike destroying the group, this stops a broadcast that waits for a dead engine.
            dist.distributed_c10d._abort_process_group(self._group.result())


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
