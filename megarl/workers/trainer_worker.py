"""The Ray worker of one rank of the actor, the critic or a frozen model, and its messages."""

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
from megarl.config.schema.frozen_models import FrozenModel
from megarl.metrics.batch_metrics import logprob_gap_by_row
from megarl.models.hf_config import read_architecture
from megarl.planning.recomputation import resolve_recompute
from megarl.planning.trainer_memory import GIB
from megarl.sync.sending_rank import SendingRank
from megarl.training.device import log_peak_memory, smallest_gpu_bytes
from megarl.training.pass_result import PassResult
from megarl.training.profiling import RankProfile


@dataclass(frozen=True)
class ReplicaBatch:
    """The rows that one data-parallel replica gets for a pass.

    Token fields travel as object-store references.
    """

    rows: Batch
    sizes: list[int]  # the number of rows in each micro-batch

    @staticmethod
    def of(batch: Batch, microbatches: list[list[int]]) -> "ReplicaBatch":
        """Selects the micro-batches' rows in order, without the text fields, which ranks do not need."""
        rows = batch.select([row for microbatch in microbatches for row in microbatch])
        needed = {
            name: rows.fields[name]
            for name in rows.fields
            if not isinstance(FIELDS[name], TextPerRow | NumbersByName)
        }
        return ReplicaBatch(Batch(**needed), [len(microbatch) for microbatch in microbatches])

    def fetch(self) -> list[Batch]:
        """Fetches the tokens from the object store, and returns the micro-batches."""
        return [self.rows.select(rows).fetched() for rows in torch.arange(len(self.rows)).split(self.sizes)]


@dataclass(frozen=True)
class RankReport:
    """What a rank returns to the controller after a pass.

    Only one rank of each replica has outputs, and fills in the lists, with an entry for each row.
    """

    result: PassResult  # without its outputs
    # Where each row's log-probs or values are stored, with NaN for tokens that were not sampled.
    places: list[RowRef] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)  # between the trainer's and the engine's log-probs
    # The value at each row's end; only from a critic's `infer`.
    at_end: list[float] = field(default_factory=list)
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
            gaps += logprob_gap_by_row(batch, per_token).tolist()
            at_end += outputs[int(mask.values.sum()) :].tolist()
        return RankReport(
            dataclasses.replace(result, outputs=[]), store_rows(rows), gaps, at_end, log_peak_memory()
        )


class TrainerWorker(SendingRank):
    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        # Imported here, so that the controller never imports Megatron, and ranks import it while engines
        # start.
        from megarl.training.mcore.model_runner import ModelRunner
        from megarl.training.mcore.trainer import Trainer

        self._make_runner, self._make_trainer = ModelRunner, Trainer
        # Set instead of `trainer` for a teacher or a separate reference.
        self.frozen_model: ModelRunner | None = None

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
        """Joins the process group at the address `at`, builds the model, and returns its description.

        With `frozen`, the rank builds that model without an optimizer, and can only `infer`.
        """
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

    def infer(self, rows: ReplicaBatch, reference: bool) -> RankReport:
        microbatches = rows.fetch()
        if self.frozen_model:
            return RankReport.of(microbatches, self.frozen_model.infer(microbatches))
        return RankReport.of(microbatches, self.trainer.infer(microbatches, reference))

    def accumulate(self, rows: ReplicaBatch) -> RankReport:
        microbatches = rows.fetch()
        return RankReport.of(microbatches, self.trainer.accumulate(microbatches))

    def update(self, rows: ReplicaBatch, lr: float, scale: float = 1.0) -> RankReport:
        microbatches = rows.fetch()
        return RankReport.of(microbatches, self.trainer.update(microbatches, lr, scale))

    def start_profile(self) -> None:
        self._profile = RankProfile()

    def write_profile(self, folder: Path) -> None:
        self._profile.stop_and_write(folder, f"actor-{torch.distributed.get_rank()}")
        del self._profile

    def begin_save(self, folder: Path) -> None:
        self.trainer.wake()  # a colocated run that stops during generation has offloaded its weights
        self.trainer.checkpointer.begin_save(folder)

    def is_written(self) -> bool:
        return self.trainer.checkpointer.is_written()

    def finish_save(self) -> None:
        self.trainer.checkpointer.finish_save()

    def load(self, folder: Path) -> None:
        self.trainer.checkpointer.load(folder)
