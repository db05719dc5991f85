"""The object that a trainer rank's worker hosts: its process group, its trainer and its weight sender."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch

from megarl.batch import Batch
from megarl.batch.fields import FIELDS, NumbersByName, TextPerRow
from megarl.batch.remote_fields import RowRef
from megarl.cluster.object_store import store_rows
from megarl.config import Config
from megarl.config.schema.trainer import FrozenModel
from megarl.metrics.logprob_gap import row_gaps
from megarl.models.hf_config import read_architecture
from megarl.planning.recomputation import resolve_recompute
from megarl.planning.trainer_memory import GIB
from megarl.sync.sending_rank import SendingRank
from megarl.training.device import log_peak_memory, smallest_gpu_bytes
from megarl.training.pass_result import PassResult


@dataclass(frozen=True)
class ReplicaBatch:
    """A data-parallel replica's rows. Stored fields travel as references, and any other as it is."""

    rows: Batch
    sizes: list[int]  # of the micro-batches

    @staticmethod
    def of(batch: Batch, microbatches: list[list[int]]) -> "ReplicaBatch":
        rows = batch.select([row for microbatch in microbatches for row in microbatch])
        needed = {
            name: rows.fields[name]
            for name in rows.fields
            if not isinstance(FIELDS[name], TextPerRow | NumbersByName)
        }
        return ReplicaBatch(Batch(**needed), [len(microbatch) for microbatch in microbatches])

    def fetch(self) -> list[Batch]:
        return [self.rows.select(rows).fetched() for rows in torch.arange(len(self.rows)).split(self.sizes)]


@dataclass(frozen=True)
class RankReport:
    """Of one pass. On the one rank of a replica that has the outputs, the lists follow the shard's rows."""

    result: PassResult  # without its outputs
    places: list[RowRef] = field(default_factory=list)  # of the outputs, with NaN for tokens not sampled
    gaps: list[float] = field(default_factory=list)
    at_end: list[float] = field(default_factory=list)  # only from a critic's `infer`
    peak_memory_gb: float = 0.0  # of this rank

    @staticmethod
    def of(microbatches: list[Batch], result: PassResult) -> "RankReport":
        if not result.outputs:
            return RankReport(result, peak_memory_gb=log_peak_memory())
        rows, gaps, at_end = [], [], []
        for batch, outputs in zip(microbatches, map(torch.from_numpy, result.outputs), strict=True):
            mask = batch.response_mask
            per_token = mask.like(
                torch.full(mask.values.shape, math.nan).masked_scatter_(mask.values, outputs)
            )
            rows += per_token.rows()
            gaps += row_gaps(batch, per_token).tolist()
            at_end += outputs[int(mask.values.sum()) :].tolist()
        return RankReport(
            dataclasses.replace(result, outputs=[]), store_rows(rows), gaps, at_end, log_peak_memory()
        )


class TrainerWorker(SendingRank):
    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        # Here, so that the controller never imports Megatron, and ranks do while the engines start.
        from megarl.training.mcore.model_runner import ModelRunner
        from megarl.training.mcore.trainer import Trainer

        self._make_runner, self._make_trainer = ModelRunner, Trainer
        self.frozen_model: ModelRunner | None = None  # in the trainer's place

    def start(
        self,
        config: Config,
        role: str,
        folder: Path,
        rank: int,
        ranks: int,
        at: tuple[str, int],
        frozen: FrozenModel | None = None,
    ) -> str:
        """With `frozen`, the rank can only `infer`."""
        self.init_process_group(rank, ranks, at, config.cluster.timeout)
        if frozen:
            self.frozen_model = self._make_runner(
                config, role, folder, frozen.model, frozen.layout.as_trainer()
            )
            return self.frozen_model.describe()
        gpu_bytes = smallest_gpu_bytes()
        if gpu_bytes and config.cluster.gpu_memory_gb:
            gpu_bytes = min(gpu_bytes, config.cluster.gpu_memory_gb * GIB)
        model = read_architecture(folder, config.model)
        config = resolve_recompute(config, role, model, ranks, gpu_bytes)
        self.trainer = self._make_trainer(config, role, folder)
        return self.trainer.describe()

    def infer(self, shard: ReplicaBatch, reference: bool) -> RankReport:
        microbatches = shard.fetch()
        if self.frozen_model:
            return RankReport.of(microbatches, self.frozen_model.infer(microbatches))
        return RankReport.of(microbatches, self.trainer.infer(microbatches, reference))

    def accumulate(self, shard: ReplicaBatch) -> RankReport:
        microbatches = shard.fetch()
        return RankReport.of(microbatches, self.trainer.accumulate(microbatches))

    def update(self, shard: ReplicaBatch, lr: float, scale: float = 1.0) -> RankReport:
        microbatches = shard.fetch()
        return RankReport.of(microbatches, self.trainer.update(microbatches, lr, scale))

    def begin_save(self, folder: Path) -> None:
        self.trainer.wake()  # a colocated run that stops during generation has offloaded its weights
        self.trainer.checkpointer.begin_save(folder)

    def is_written(self) -> bool:
        return self.trainer.checkpointer.is_written()

    def finish_save(self) -> None:
        self.trainer.checkpointer.finish_save()

    def load(self, folder: Path) -> None:
        self.trainer.checkpointer.load(folder)
