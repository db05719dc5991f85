"""The methods that a weight sync calls on each of the actor's ranks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import Tensor

from megarl.cluster.distributed_worker import DistributedWorker
from megarl.engines.fp8 import quantize_weights, transposed_tensors
from megarl.sync.buckets import pack_buckets
from megarl.sync.deltas import ShardChecksums
from megarl.sync.senders import BroadcastSender, HandleSender, SendResult
from megarl.training.device import backend, device

if TYPE_CHECKING:
    from megarl.training.mcore.snapshot import WeightSnapshot
    from megarl.training.mcore.trainer import Trainer


class SendingRank(DistributedWorker):
    """The part of a trainer worker that sends its weights to the engines."""

    trainer: "Trainer"

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._sender: BroadcastSender | HandleSender | None = None
        self._buckets: Iterator[dict[str, Tensor]] = iter(())
        self._snapshot: WeightSnapshot | None = None
        self._checksums: ShardChecksums | None = None  # during a delta sync

    def offload(self, *, weights: bool) -> None:
        self.trainer.offload(weights=weights)

    def wake(self) -> None:
        self.trainer.wake()

    def open_broadcast(self, name: str, world_size: int) -> tuple[str, int, str]:
        """Creates this stage's process group. Returns its address, port and backend for the engines."""
        address, port = self.open_store()
        self._sender = BroadcastSender(self._store, name, world_size, self.trainer.config.cluster.timeout)
        return address, port, backend()

    def open_handles(self, *, has_engine: bool) -> None:
        """Prepares a colocated sync. `has_engine` says whether an engine's rank shares this rank's GPU."""
        self._sender = HandleSender(self.trainer.chunks[0].pg_collection.pp, has_engine=has_engine)

    def begin_full_sync(self) -> None:
        self._snapshot = self._checksums = None
        self._start_buckets(self.trainer.weights(for_engines=True))

    def snapshot_weights(self) -> None:
        """Keeps a copy of the weights that the engines now hold, so that the next sync can be a delta."""
        self._snapshot = self.trainer.snapshot()

    def begin_delta(self) -> None:
        assert self._snapshot
        self.finish_step()
        self._checksums = ShardChecksums(self.trainer.synced_model.shapes, device())
        self._start_buckets(self._snapshot.advance(self._checksums.add))

    def send_bucket(self) -> list[Any]:
        """Gathers the next bucket and starts sending it. Returns the messages for the engines, if any.

        Every rank takes part in the gathering, whether it sends or not.
        """
        bucket = next(self._buckets, None)
        if self._sender is None:
            return []
        if bucket and self.trainer.config.rollout.quantization == "fp8":
            bucket = quantize_weights(bucket, transposed_tensors(self.trainer.model))
        return self._sender.send(bucket)

    def send_delta(self) -> list[Any]:
        """Like `send_bucket`, but sends only the elements that have changed.

        Buckets are cut by the full sizes of their tensors, so that all ranks agree on them.
        """
        bucket = next(self._buckets, None)
        if bucket and isinstance(self._sender, BroadcastSender):
            return [self._sender.send_delta(bucket)]
        return []

    def check_sender(self) -> str | None:
        return self._sender.check() if isinstance(self._sender, BroadcastSender) else None

    def finish_step(self) -> None:
        self.trainer.optimizer.finish_step()

    def store_adapters(self) -> tuple[Any, int]:
        """Puts this stage's adapters into Ray's object store as a safetensors file.

        Returns the reference, and the file's size in bytes.
        """
        import ray

        contents = safetensors.torch.save(self.trainer.adapter_tensors())
        return ray.put(contents), len(contents)

    def finish_sync(self) -> SendResult:
        expected = self._checksums.over_all_ranks() if self._checksums else {}
        if isinstance(self._sender, BroadcastSender):
            return self._sender.finish(expected)
        return self._sender.finish() if self._sender else SendResult()

    def _start_buckets(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._buckets = pack_buckets(tensors, int(self.trainer.config.rollout.sync_bucket_mb * 2**20))
