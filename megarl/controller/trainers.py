"""A model's ranks as one object: hands out rows, and puts the results back in the batch's order."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.algorithms import has_gradient, learning_rate, loss_weights
from megarl.batch import Batch, Ragged
from megarl.batch.partition import partition
from megarl.cluster.store import describe_rows, ensure_stored
from megarl.cluster.workers import WorkerGroup
from megarl.config import Config
from megarl.controller.timing import Work
from megarl.training.results import PassResult
from megarl.workers.trainer import TrainerWorker


@dataclass
class Update:
    """What a step's optimizer steps came to."""

    outputs: Ragged  # of the first one's forward pass
    metrics: dict[str, float] = field(default_factory=dict)
    steps: int = 0


class TrainerGroup:
    def __init__(self, config: Config, role: str, workers: WorkerGroup[TrainerWorker]) -> None:
        self.config, self.role, self.workers = config, role, workers
        self.layout = config.trainers[role]
        self.work = Work(role)

    def start(self, folders: Sequence[Path]) -> str:
        """Builds the model, each rank from its folder. Returns what it runs on."""
        at, ranks = self.workers.call_one(0, TrainerWorker.open_store), len(self.workers)
        calls = [
            self.workers.submit(rank, TrainerWorker.start, self.config, self.role, folder, rank, ranks, at)
            for rank, folder in enumerate(folders)
        ]
        return self.workers.wait(calls)[0]

    @property
    def steps_once(self) -> bool:
        return self.layout.minibatches == self.layout.epochs == 1

    def logprobs(self, batch: Batch, rows: Tensor, *, reference: bool = False) -> Ragged:
        """For the sampled tokens of the rows where `rows` is true; NaN elsewhere."""
        return self._infer(batch, rows, reference)[0]

    def values(self, batch: Batch, rows: Tensor) -> tuple[Ragged, Tensor]:
        """The value before each sampled token, and after each row's end."""
        return self._infer(batch, rows, reference=False)

    def update(self, batch: Batch, step: int) -> Update:
        lr = learning_rate(self.layout, step, self.config.run.steps)
        update, sums = Update(_unknown(batch)), Counter[str]()
        norms, tokens, non_finite = list[float](), 0, 0
        self.work.offer(batch, self.layout.epochs)
        for rows, weights in self._optimizer_batches(batch, step):
            plan, results = self._run(TrainerWorker.update, batch.replace(loss_weight=weights), rows, lr)
            if not math.isfinite(results[0].grad_norm):
                non_finite += 1
                continue
            if not norms:
                update.outputs = _scatter(batch, plan, results)[0]
            norms.append(results[0].grad_norm)
            tokens += int(batch.response_mask.sum()[rows].sum())
            for result in results:
                sums.update(result.sums)
        update.steps = len(norms)
        metrics = {
            "loss": sums.pop("loss", 0.0) / max(1, len(norms)),
            "grad_norm": sum(norms) / max(1, len(norms)),
            **{name: total / tokens for name, total in sums.items()},
            "lr": lr,
            "optimizer_steps": len(norms),
            "non_finite_steps": non_finite,
        }
        update.metrics = {f"{self.role}/{name}": value for name, value in metrics.items()}
        return update

    def _optimizer_batches(self, batch: Batch, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """For each optimizer step, the rows that have a gradient, and every row's loss weight."""
        valid = ((batch.sample_mask > 0) & (batch.response_mask.sum() > 0)).nonzero().flatten()
        needed = has_gradient(batch, self.config) if self.role == "actor" else batch.sample_mask > 0
        groups = batch.group[valid].unique(return_inverse=True)[1]
        for epoch in range(self.layout.epochs):
            # Groups are shuffled whole, so that their rows can still share a prompt.
            random = torch.Generator().manual_seed(hash((self.config.run.seed, step, epoch)) % 2**63)
            order = valid[torch.randperm(len(valid), generator=random)[groups].argsort(stable=True)]
            for rows in order.tensor_split(self.layout.minibatches):
                if needed[rows].any():
                    member = torch.zeros(len(batch), dtype=torch.bool).index_fill(0, rows, True)
                    masked = batch.replace(sample_mask=batch.sample_mask * member)
                    yield member & needed, loss_weights(masked, self.config)

    def _infer(self, batch: Batch, rows: Tensor, reference: bool) -> tuple[Ragged, Tensor]:
        self.work.offer(batch)
        rows = rows & (batch.response_mask.sum() > 0)
        plan, results = self._run(TrainerWorker.infer, batch, rows, reference) if rows.any() else ([], [])
        return _scatter(batch, plan, results)

    def _run[A](
        self, method: Callable[[TrainerWorker, Any, A], PassResult], batch: Batch, rows: Tensor, arg: A
    ) -> tuple[list[Tensor], list[PassResult]]:
        """Gives every micro-batch's rows, and each data-parallel replica's result, in one order."""
        import ray

        layout, index = self.layout, rows.nonzero().flatten()
        replicas = len(self.workers) // layout.replica_size
        plan = partition(
            batch,
            index.tolist(),
            ranks=replicas,
            budget=layout.max_tokens_per_microbatch,
            multiple=layout.pp if layout.vpp > 1 else 1,
            share_prompts=layout.share_prompts,
        )
        batch = ensure_stored(batch)
        indices = [[torch.tensor(part, dtype=torch.int64) for part in parts] for parts in plan]
        shards = [ray.put([describe_rows(batch, part) for part in parts]) for parts in indices]
        # Megatron orders ranks by tensor, context, data and then pipeline parallelism.
        block = layout.tp * layout.cp
        ranks = range(len(self.workers))
        calls = [self.workers.submit(rank, method, shards[rank // block % replicas], arg) for rank in ranks]
        results = self.workers.wait(calls)[-replicas * block :: block]
        self.work.add(method.__name__, results)
        return [part for parts in indices for part in parts], results


def _unknown(batch: Batch) -> Ragged:
    return batch.response_ids.like(torch.full(batch.response_ids.values.shape, math.nan))


def _scatter(batch: Batch, plan: list[Tensor], results: list[PassResult]) -> tuple[Ragged, Tensor]:
    """The outputs at the sampled tokens, and those after each row's end."""
    per_token, at_end = _unknown(batch), torch.full((len(batch),), math.nan)
    targets, masks, counts = per_token.rows(), batch.response_mask.rows(), batch.response_mask.sum()
    for rows, outputs in zip(plan, (output for result in results for output in result.outputs), strict=True):
        sizes = counts[rows].tolist()
        *parts, ends = torch.tensor(outputs).split([*sizes, len(outputs) - sum(sizes)])
        for row, part in zip(rows.tolist(), parts, strict=True):
            targets[row].masked_scatter_(masks[row], part)
        if len(ends):
            at_end[rows] = ends
    return per_token, at_end
