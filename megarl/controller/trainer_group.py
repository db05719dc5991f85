"""All Megatron ranks of one model, as one object for the loop.

It divides a batch's rows among the data-parallel replicas, and puts their results back in the batch's order.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate

import torch
from torch import Tensor

from megarl.algorithms import has_gradient, learning_rate, loss_shares, loss_weights
from megarl.algorithms.roles import frozen_models
from megarl.batch import Batch, Ragged
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.partition import partition
from megarl.batch.remote_fields import RemoteRagged, RowRef
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import Config
from megarl.controller.timing import ComputeStats
from megarl.errors import LossError
from megarl.training.pass_result import PassResult
from megarl.utils.files import step_name
from megarl.workers.trainer_worker import RankReport, ReplicaBatch, TrainerWorker


@dataclass(frozen=True)
class ForwardOutputs:
    """What a forward pass gives for each row of a batch. A row that it skipped has NaN."""

    per_token: Ragged  # log-probs, or a critic's values. They stay in the object store
    at_end: Tensor  # a critic's value after each row
    logprob_gaps: Tensor  # each row's mean distance from the engine's log-probs

    @staticmethod
    def gather(batch: Batch, reports: Sequence[tuple[list[int], RankReport]]) -> "ForwardOutputs":
        """Joins the reports of all replicas. Each comes with the indices of the rows that it is about."""
        places: list[RowRef | None] = [None] * len(batch)
        at_end = torch.full((len(batch),), math.nan)
        logprob_gaps = torch.full((len(batch),), math.nan, dtype=torch.float64)
        for rows, report in reports:
            for row, place in zip(rows, report.places, strict=True):
                places[row] = place
            logprob_gaps[rows] = torch.tensor(report.gaps, dtype=torch.float64)
            if report.at_end:
                at_end[rows] = torch.tensor(report.at_end)
        return ForwardOutputs(
            RemoteRagged(places, batch.response_ids.lengths, torch.float32), at_end, logprob_gaps
        )

    @staticmethod
    def unknown(batch: Batch) -> "ForwardOutputs":
        return ForwardOutputs.gather(batch, [])


@dataclass
class UpdateResult:
    """The loss and statistics of one step's update, which may take several optimizer steps."""

    role: str
    lr: float
    outputs: ForwardOutputs | None = None  # of the first optimizer step's forward pass
    grad_norms: list[float] = field(default_factory=list)
    non_finite_steps: int = 0
    sums: Counter[str] = field(default_factory=Counter)
    tokens: int = 0

    def add(self, results: Sequence[PassResult], tokens: int, scale: float = 1.0) -> None:
        """Adds one optimizer step. The last of its `results` has the gradient norm."""
        if not math.isfinite(results[-1].grad_norm):
            self.non_finite_steps += 1
            return
        self.grad_norms.append(results[-1].grad_norm)
        self.tokens += tokens
        for result in results:
            self.sums.update(result.sums | {"loss": result.sums.get("loss", 0.0) * scale})

    @property
    def optimizer_steps(self) -> int:
        return len(self.grad_norms)

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {
            "loss": self.sums["loss"] / max(1, self.optimizer_steps),
            "grad_norm": sum(self.grad_norms) / max(1, self.optimizer_steps),
            **{name: total / self.tokens for name, total in self.sums.items() if name != "loss"},
            "lr": self.lr,
            "optimizer_steps": self.optimizer_steps,
            "non_finite_steps": self.non_finite_steps,
        }
        return {f"{self.role}/{name}": value for name, value in metrics.items()}


class TrainerGroup:
    def __init__(
        self,
        config: Config,
        role: str,
        workers: WorkerGroup[TrainerWorker],
        while_waiting: Callable[[], None] | None = None,
    ) -> None:
        """`while_waiting` is called repeatedly while the ranks compute, to keep the engines busy."""
        self.config = config
        self.role = role
        self.workers = workers
        self.while_waiting = while_waiting
        self._frozen = frozen_models(config).get(role)
        self.role_config = self._frozen.layout.as_trainer() if self._frozen else config.trainer(role)
        self.stats = ComputeStats(role)

    def start(self, folders: Sequence[Path]) -> str:
        """Builds the model, each rank from its folder. Returns a description of its kernels."""
        rendezvous = self.workers.call_one(0, TrainerWorker.open_store)
        ranks = len(self.workers)
        calls = [
            self.workers.submit(
                rank,
                TrainerWorker.start,
                self.config,
                self.role,
                folder,
                rank,
                ranks,
                rendezvous,
                self._frozen,
            )
            for rank, folder in enumerate(folders)
        ]
        return self.workers.wait(calls)[0]

    @property
    def steps_once_per_batch(self) -> bool:
        return self.role_config.minibatches == self.role_config.epochs == 1

    def infer(self, batch: Batch, rows: Tensor, *, reference: bool = False) -> ForwardOutputs:
        """A forward pass without gradients, for the rows where `rows` is true."""
        self.stats.count_naive_tokens(batch)
        rows = rows & (batch.response_mask.sum() > 0)
        if not rows.any():
            return ForwardOutputs.unknown(batch)
        return self.run(TrainerWorker.infer, batch, rows, reference)[0]

    def logprobs(self, batch: Batch, rows: Tensor, *, reference: bool = False) -> Ragged:
        return self.infer(batch, rows, reference=reference).per_token

    def values(self, batch: Batch, rows: Tensor) -> tuple[Ragged, Tensor]:
        """The value before each sampled token, and after each row's end."""
        outputs = self.infer(batch, rows)
        return outputs.per_token, outputs.at_end

    def update(self, batch: Batch, step: int) -> UpdateResult:
        update = UpdateResult(self.role, learning_rate(self.role_config, step, self.config.run.steps))
        self.stats.count_naive_tokens(batch, self.role_config.epochs)
        for rows, weights in self._optimizer_batches(batch, step):
            try:
                outputs, results = self.run(
                    TrainerWorker.update, batch.replace(loss_weight=weights), rows, update.lr
                )
            except LossError as error:
                error.after_optimizer_step = update.optimizer_steps > 0
                raise
            update.add(results, int(batch.response_mask.sum()[rows].sum()))
            if update.optimizer_steps and update.outputs is None:
                update.outputs = outputs
        return update

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        """Profiles every rank during the block, if the step is one of `actor.profile_steps`."""
        if step not in self.config.actor.profile_steps:
            yield
            return
        self.workers.call(TrainerWorker.start_profile)
        yield
        folder = Path(str(self.config.run.dir), "logs", "profiles", step_name(step))
        self.workers.call(TrainerWorker.write_profile, folder)

    def run[**P](
        self,
        method: Callable[Concatenate[TrainerWorker, Any, P], RankReport],
        batch: Batch,
        rows: Tensor,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> tuple[ForwardOutputs, list[PassResult]]:
        """Calls `method` on all ranks, each with its replica's rows. Returns a result for each replica."""
        import ray

        trainer, ranks = self.role_config, range(len(self.workers))
        replicas = len(ranks) // trainer.replica_size
        plan = partition(
            batch,
            rows.nonzero().flatten().tolist(),
            ranks=replicas,
            budget=trainer.max_tokens_per_microbatch,
            multiple=trainer.pp if trainer.vpp > 1 else 1,
            share_prompts=trainer.share_prompts,
        )
        shards = [ray.put(ReplicaBatch.of(batch, microbatches)) for microbatches in plan]
        calls = [self.workers.submit(r, method, shards[self._replica_of(r)], *args, **kwargs) for r in ranks]
        rank_reports = self.workers.wait(calls, self.while_waiting)
        for report in rank_reports:
            if report.result.loss_error:
                raise LossError(report.result.loss_error)
        reports = [rank_reports[self._reporting_rank(replica)] for replica in range(replicas)]
        results = [report.result for report in reports]
        self.stats.add(method.__name__, results)
        self.stats.peak_memory_gb = [report.peak_memory_gb for report in rank_reports]
        rows_by_replica = [
            [row for microbatch in microbatches for row in microbatch] for microbatches in plan
        ]
        return ForwardOutputs.gather(batch, list(zip(rows_by_replica, reports, strict=True))), results

    def _replica_of(self, rank: int) -> int:
        """Megatron orders ranks by tensor, context, data and then pipeline parallelism."""
        within_stage = rank % (len(self.workers) // self.role_config.pp)
        return within_stage // (self.role_config.tp * self.role_config.cp)

    def _reporting_rank(self, replica: int) -> int:
        """The replica's first rank in the last pipeline stage."""
        last_stage = len(self.workers) - len(self.workers) // self.role_config.pp
        return last_stage + replica * self.role_config.tp * self.role_config.cp

    def _optimizer_batches(self, batch: Batch, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each optimizer step, the rows that have a gradient, and every row's loss weight."""
        episodes, has_tokens = EpisodeIndex(batch), batch.response_mask.sum() > 0
        valid = episodes.any((batch.sample_mask > 0) & has_tokens).nonzero().flatten()
        needed = has_gradient(batch, self.config) if self.role == "actor" else batch.sample_mask > 0
        needed &= has_tokens
        groups = batch.group[episodes.first_row[valid]].unique(return_inverse=True)[1]
        for epoch in range(self.role_config.epochs):
            # Groups are shuffled whole, so that their rows can still share a prompt. No episode is split.
            generator = torch.Generator().manual_seed(hash((self.config.run.seed, step, epoch)) % 2**63)
            order = valid[torch.randperm(len(valid), generator=generator)[groups].argsort(stable=True)]
            for chosen in order.tensor_split(self.role_config.minibatches):
                in_minibatch = torch.isin(episodes.of_row, chosen)
                if (in_minibatch & needed).any():
                    masked = batch.replace(sample_mask=batch.sample_mask.where(in_minibatch, 0))
                    yield in_minibatch & needed, loss_weights(masked, self.config)


class StreamedUpdate:
    """One optimizer step on a batch that comes in parts.

    The ranks add up the parts' gradients undivided, and divide once, when the denominator is known.
    """

    def __init__(self, actor: TrainerGroup, step: int) -> None:
        self._actor = actor
        self.result = UpdateResult(actor.role, learning_rate(actor.role_config, step, actor.config.run.steps))
        self._results: list[PassResult] = []
        self._denominator = 0.0
        self._tokens = 0

    def add(self, part: Batch, *, is_last: bool) -> ForwardOutputs:
        actor = self._actor
        actor.stats.count_naive_tokens(part)
        rows = has_gradient(part, actor.config)
        shares, denominator = loss_shares(part, actor.config)
        part = part.replace(loss_weight=shares)
        self._denominator += denominator
        self._tokens += int(part.response_mask.sum()[rows].sum())
        if is_last and self._tokens:
            # This pass reduces the gradient and steps, so it runs even if the part has no rows.
            scale = 1 / self._denominator
            outputs, results = actor.run(TrainerWorker.update, part, rows, self.result.lr, scale)
            self.result.add([*self._results, *results], self._tokens, scale)
            return outputs
        if not rows.any():
            return ForwardOutputs.unknown(part)
        outputs, results = actor.run(TrainerWorker.accumulate, part, rows)
        self._results += results
        return outputs
