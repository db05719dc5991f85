"""The object that a trainer rank's worker hosts: its process group, its trainer and its weight sender."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megarl.analysis.memory import GIB
from megarl.analysis.recomputation import settle_recomputation
from megarl.cluster.rank import Rank
from megarl.cluster.store import fetch_rows
from megarl.config import Config
from megarl.sync.buckets import buckets
from megarl.sync.senders import BroadcastSender, HandleSender
from megarl.training.architecture import read_architecture
from megarl.training.device import backend, smallest_gpu_bytes
from megarl.training.mcore.trainer import Trainer
from megarl.training.results import PassResult


class TrainerWorker(Rank):
    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._sender: BroadcastSender | HandleSender | None = None
        self._buckets: Iterator[dict[str, torch.Tensor]] = iter(())

    def start(
        self, config: Config, role: str, folder: Path, rank: int, ranks: int, at: tuple[str, int]
    ) -> str:
        self._config = config
        self.join(rank, ranks, at, config.cluster.timeout)
        gpu_bytes = smallest_gpu_bytes()
        if gpu_bytes and config.cluster.gpu_memory_gb:
            gpu_bytes = min(gpu_bytes, config.cluster.gpu_memory_gb * GIB)
        config = settle_recomputation(config, role, read_architecture(folder), ranks, gpu_bytes)
        self.trainer = Trainer(config, role, folder)
        return self.trainer.describe()

    def infer(self, microbatches: list[dict[str, Any]], reference: bool) -> PassResult:
        return self.trainer.infer(fetch_rows(microbatches), reference)

    def update(self, microbatches: list[dict[str, Any]], lr: float) -> PassResult:
        return self.trainer.update(fetch_rows(microbatches), lr)

    def checkpoint(self, method: str, *args: Any) -> Any:
        return getattr(self.trainer.checkpointer, method)(*args)

    def offload(self, weights_too: bool) -> None:
        self.trainer.offload(weights=weights_too)

    def wake(self) -> None:
        self.trainer.wake()

    def open_broadcast(self, name: str, world_size: int) -> tuple[str, int, str]:
        address, port = self.open_store()
        self._sender = BroadcastSender(self._store, name, world_size, self._config.cluster.timeout)
        return address, port, backend()

    def open_handles(self, has_engine: bool) -> None:
        self._sender = HandleSender(self.trainer.chunks[0].pg_collection.pp, has_engine=has_engine)

    def begin_sync(self) -> None:
        self._buckets = buckets(self.trainer.weights(), int(self._config.rollout.sync_bucket_mb * 2**20))

    def send_bucket(self) -> list[Any]:
        """Every rank takes part in the gathering, whether it sends or not."""
        bucket = next(self._buckets, None)
        return self._sender.send(bucket) if self._sender else []

    def finish_sync(self) -> None:
        if self._sender:
            self._sender.finish()
