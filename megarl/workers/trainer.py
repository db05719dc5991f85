"""The object that a trainer rank's worker hosts: its process group, its trainer and its weight sender."""

from pathlib import Path
from typing import Any

from megarl.cluster.store import fetch_rows
from megarl.config import Config
from megarl.planning.memory import GIB
from megarl.planning.recomputation import settle_recomputation
from megarl.sync.rank import SendingRank
from megarl.training.architecture import read_architecture
from megarl.training.device import smallest_gpu_bytes
from megarl.training.results import PassResult


class TrainerWorker(SendingRank):
    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        # Here, so that the controller never imports Megatron, and ranks do while the engines start.
        from megarl.training.mcore.trainer import Trainer

        self._make_trainer = Trainer

    def start(
        self, config: Config, role: str, folder: Path, rank: int, ranks: int, at: tuple[str, int]
    ) -> str:
        self.join(rank, ranks, at, config.cluster.timeout)
        gpu_bytes = smallest_gpu_bytes()
        if gpu_bytes and config.cluster.gpu_memory_gb:
            gpu_bytes = min(gpu_bytes, config.cluster.gpu_memory_gb * GIB)
        config = settle_recomputation(config, role, read_architecture(folder), ranks, gpu_bytes)
        self.trainer = self._make_trainer(config, role, folder)
        return self.trainer.describe()

    def infer(self, microbatches: list[dict[str, Any]], reference: bool) -> PassResult:
        return self.trainer.infer(fetch_rows(microbatches), reference)

    def update(self, microbatches: list[dict[str, Any]], lr: float) -> PassResult:
        return self.trainer.update(fetch_rows(microbatches), lr)

    def begin_save(self, folder: Path) -> None:
        self.trainer.checkpointer.begin_save(folder)

    def is_written(self) -> bool:
        return self.trainer.checkpointer.is_written()

    def finish_save(self) -> None:
        self.trainer.checkpointer.finish_save()

    def load(self, folder: Path) -> None:
        self.trainer.checkpointer.load(folder)
