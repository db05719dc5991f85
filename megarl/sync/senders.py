"""The two ways in which an actor rank hands a bucket to the engines: a broadcast, or a CUDA IPC handle."""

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
from megarl.sync.buckets import BucketManifest, flatten
from megarl.sync.deltas import encode, find_mismatches
from megarl.training.device import backend, device, synchronize

# The controller sets this key in a sender's store to close its group. A Ray call could not do that: it would
# queue behind the very call that is stuck.
CLOSE_KEY = "megarl-close"
_POLL_SECONDS = 0.2


@dataclass
class SendResult:
    """The outcome of one sync on one actor rank."""

    bytes_sent: int = 0
    mismatched: list[str] = field(default_factory=list)  # the tensors of a delta that failed their checksum
    broadcast_error: str | None = None  # see `BroadcastSender.check`


class BroadcastSender:
    """Broadcasts buckets to engines on GPUs of their own. The first rank of each pipeline stage has one.

    The broadcasts run on a thread, so one bucket is sent while the next is gathered.
    """

    def __init__(self, store: dist.Store, name: str, world_size: int, timeout: float) -> None:
        from sglang.srt.utils.common import init_custom_process_group

        # Joining and broadcasting block until the engines do the same, which the controller tells them
        # to do only when this rank has answered. So both happen on a thread.
        rank_device = device()
        self._accelerator = torch.get_device_module(rank_device)
        self._thread = ThreadPoolExecutor(
            1, initializer=self._accelerator.set_device, initargs=(rank_device,)
        )
        # NCCL runs on the current stream. On the default one, the next bucket's gathers would wait for it.
        self._stream = self._accelerator.Stream()
        self._store, self._name = store, name
        self._bytes_sent = 0  # in this sync
        self._engine_checksums: dict[str, list[int]] = {}  # by tensor, during a delta sync
        self._sending: deque[Future[None]] = deque()
        self._broadcast_error: str | None = None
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

    def send(self, bucket: dict[str, Tensor] | None) -> list[BucketManifest]:
        """Starts the bucket's broadcast. Returns the manifest that the engines need to receive it, if any."""
        if bucket is None:
            return []
        self._wait(max_pending=1)
        manifest, flat = flatten(bucket)
        self._start(lambda: self._broadcast(flat))
        return [manifest]

    def send_delta(self, bucket: dict[str, Tensor]) -> str:
        """Starts the delta's broadcast. Returns the request that has an engine call `loader.load_delta`."""
        self._wait(max_pending=1)
        header, message = encode(bucket)
        self._start(lambda: self._broadcast_delta(message, header["manifest"]["names"]))
        # SGLang hands a loader nothing but named tensors, so the header travels as a placeholder's name.
        return _serialize_on_cpu([(json.dumps({"group": self._name, "header": header}), torch.zeros(1))])

    def check(self) -> str | None:
        """Returns the error of a broadcast that has failed, for which the engines may still be waiting.

        It is returned and not raised, because the rank itself is healthy and can still save a checkpoint.
        """
        for future in self._sending:
            if future.done():
                future.result()
        return self._broadcast_error

    def finish(self, expected: dict[str, list[int]]) -> SendResult:
        """Waits for all broadcasts. `expected` has the actor's checksums of the tensors sent as deltas."""
        self._wait(max_pending=0)
        result = SendResult(
            self._bytes_sent, find_mismatches(expected, self._engine_checksums), self._broadcast_error
        )
        self._bytes_sent, self._engine_checksums = 0, {}
        return result

    def _start(self, transfer: Callable[[], None]) -> None:
        """Runs a transfer on the thread. A network failure is recorded, and skips all later transfers."""

        def run() -> None:
            if self._broadcast_error:
                return
            try:
                with self._accelerator.stream(self._stream):
                    transfer()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # gloo has no type of its own for a peer that is gone
                self._broadcast_error = f"{type(error).__name__}: {error}"

        synchronize()  # the other stream must not read the message before it is written
        self._sending.append(self._thread.submit(run))

    def _wait(self, *, max_pending: int) -> None:
        while len(self._sending) > max_pending:
            wait([self._sending[0], self._closed], return_when=FIRST_COMPLETED)
            if self._closed.done():
                raise RunError("the controller has given up on this weight sync")
            self._sending[0].result()  # a failed transfer stays queued, for `check` to find
            self._sending.popleft()

    def _broadcast_delta(self, message: Tensor, names: list[str]) -> None:
        self._broadcast(message)
        checksums = message.new_zeros(len(names), 2, dtype=torch.int64)
        dist.all_reduce(checksums, group=self._group.result())
        self._engine_checksums |= zip(names, checksums.tolist(), strict=True)

    def _broadcast(self, flat: Tensor) -> None:
        dist.broadcast(flat, group=self._group.result(), group_src=0)
        synchronize()  # before the bucket's memory goes back to the default stream
        self._bytes_sent += len(flat)

    def _close_when_told(self) -> None:
        while not self._store.check([CLOSE_KEY]):
            time.sleep(_POLL_SECONDS)
        self._closed.set_result(None)
        self._thread.shutdown(wait=False, cancel_futures=True)
        if not self._group.cancelled() and not self._group.exception():
            # Unlike destroying the group, this stops a broadcast that waits for a dead engine.
            dist.distributed_c10d._abort_process_group(self._group.result())


class HandleSender:
    """Shares buckets with engines on the actor's own GPUs, where NCCL refuses a second rank.

    Every rank has one. It gets every stage's bucket onto its GPU, and gives the engine rank on that GPU a
    CUDA IPC handle. A rank without an engine makes no handle, because torch keeps a tensor until its handle
    has been opened and closed.
    """

    def __init__(self, pipeline: dist.ProcessGroup, *, has_engine: bool) -> None:
        self._pipeline = pipeline
        self._has_engine = has_engine
        # The buffers of the last two rounds, which the engines may still be reading.
        self._shared_buffers: deque[list[Tensor]] = deque(maxlen=2)
        self._result = SendResult()

    def send(self, bucket: dict[str, Tensor] | None) -> list[str]:
        """Exchanges buckets with the other stages. Returns a handle for each stage that had one."""
        own_bytes = description = None
        if bucket:
            manifest, own_bytes = flatten(bucket)
            description = (manifest, len(own_bytes))
        descriptions: list[Any] = [None] * self._pipeline.size()
        dist.all_gather_object(descriptions, description, self._pipeline)
        self._shared_buffers.append([])
        handles = []
        for stage, description in enumerate(descriptions):
            if description is None:
                continue
            manifest, size = description
            flat = shareable_buffer(size)
            if own_bytes is not None and stage == self._pipeline.rank():
                flat.copy_(own_bytes)
                self._result.bytes_sent += size
            dist.broadcast(flat, group=self._pipeline, group_src=stage)
            synchronize()
            if self._has_engine:
                self._shared_buffers[-1].append(flat)
                handles.append(make_handle(manifest, flat))
        return handles

    def finish(self) -> SendResult:
        self._shared_buffers.clear()
        result, self._result = self._result, SendResult()
        return result


def shareable_buffer(size: int) -> Tensor:
    """Allocates bytes that another process can open through a CUDA IPC handle.

    They lie outside expandable segments, because opening those needs ptrace rights, which containers lack.
    """
    settings = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.empty(size, dtype=torch.uint8, device=device())
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def make_handle(manifest: BucketManifest, flat: Tensor) -> str:
    """Serialises a bucket for SGLang's /update_weights_from_tensor."""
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
