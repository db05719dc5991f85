"""What a weight sync asks of each of the actor's ranks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor

from megarl.cluster.rank import Rank
from megarl.sync.buckets import buckets
from megarl.sync.senders import BroadcastSender, HandleSender
from megarl.training.device import backend

if TYPE_CHECKING:
    from megarl.training.mcore.trainer import Trainer


class SendingRank(Rank):
    trainer: "Trainer"

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._sender: BroadcastSender | HandleSender | None = None
        self._buckets: Iterator[dict[str, Tensor]] = iter(())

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
        self._buckets = buckets(
            self.trainer.weights(), int(self.trainer.config.rollout.sync_bucket_mb * 2**20)
        )

    def send_bucket(self) -> list[Any]:
        """Every rank takes part in the gathering, whether it sends or not."""
        bucket = next(self._buckets, None)
        return self._sender.send(bucket) if self._sender else []

    def finish_sync(self) -> None:
        if self._sender:
            self._sender.finish()
