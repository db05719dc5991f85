"""What a weight sync asks of each of the actor's ranks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import Tensor

from megarl.cluster.distributed_worker import DistributedWorker
from megarl.engines.fp8 import quantize_weights
from megarl.sync.buckets import buckets
from megarl.sync.deltas import Tallies
from megarl.sync.senders import BroadcastSender, HandleSender, Receipt
from megarl.training.device import backend, device

if TYPE_CHECKING:
    from megarl.training.mcore.snapshot import WeightSnapshot
    from megarl.training.mcore.trainer import Trainer


class SendingRank(DistributedWorker):
    trainer: "Trainer"

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._sender: BroadcastSender | HandleSender | None = None
        self._buckets: Iterator[dict[str, Tensor]] = iter(())
        self._snapshot: WeightSnapshot | None = None
        self._checksums: Tallies | None = None  # during a delta sync

    def offload(self, *, weights: bool) -> None:
        self.trainer.offload(weights=weights)

    def wake(self) -> None:
        self.trainer.wake()

    def open_broadcast(self, name: str, world_size: int) -> tuple[str, int, str]:
        address, port = self.open_store()
        self._sender = BroadcastSender(self._store, name, world_size, self.trainer.config.cluster.timeout)
        return address, port, backend()

    def open_handles(self, *, has_engine: bool) -> None:
        self._sender = HandleSender(self.trainer.chunks[0].pg_collection.pp, has_engine=has_engine)

    def begin_sync(self) -> None:
        """Of all weights."""
        self._snapshot = self._checksums = None
        self._fill_buckets(self.trainer.weights())

    def remember_weights(self) -> None:
        """Called when the engines hold them, so that the next sync can be a delta."""
        self._snapshot = self.trainer.snapshot()

    def begin_delta(self) -> None:
        assert self._snapshot
        self.finish_step()
        self._checksums = Tallies(self.trainer.model.shapes, device())
        self._fill_buckets(self._snapshot.advance(self._checksums.add))

    def send_bucket(self) -> list[Any]:
        """Every rank takes part in the gathering, whether it sends or not."""
        bucket = next(self._buckets, None)
        if self._sender is None:
            return []
        if bucket and self.trainer.config.rollout.quantization == "fp8":
            bucket = quantize_weights(bucket)
        return self._sender.send(bucket)

    def send_delta(self) -> list[Any]:
        """The changes to the next bucket. Buckets go by whole sizes, on which all ranks agree."""
        bucket = next(self._buckets, None)
        if bucket and isinstance(self._sender, BroadcastSender):
            return [self._sender.send_delta(bucket)]
        return []

    def check_sender(self) -> str | None:
        return self._sender.check() if isinstance(self._sender, BroadcastSender) else None

    def finish_step(self) -> None:
        self.trainer.optimizer.finish_step()

    def store_adapters(self) -> tuple[Any, int]:
        """Puts this stage's into Ray's store, as the bytes of a file. Returns the reference, and the size."""
        import ray

        contents = safetensors.torch.save(self.trainer.adapter_tensors())
        return ray.put(contents), len(contents)

    def finish_sync(self) -> Receipt:
        expected = self._checksums.over_all_ranks() if self._checksums else {}
        if isinstance(self._sender, BroadcastSender):
            return self._sender.finish(expected)
        return self._sender.finish() if self._sender else Receipt()

    def _fill_buckets(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._buckets = buckets(tensors, int(self.trainer.config.rollout.sync_bucket_mb * 2**20))
