"""Supervised batches: a data set as the loop's source, and the loss on a held-out one."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import torch

from megarl.batch import Batch
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.config import Config
from megarl.controller.timing import Timer
from megarl.controller.trainer_group import TrainerGroup
from megarl.data import Position, Prompt, PromptCursor, TaskMix
from megarl.metrics.batch_metrics import rows_by_task
from megarl.workers.sft_worker import SFTWorker
from megarl.workers.token_worker import TokenWorker

log = logging.getLogger(__name__)

_VALIDATION_ROWS = 1024  # in one pass, unless a step has more


class ExampleWorkers:
    """One on each node."""

    def __init__(self, config: Config, nodes: Nodes, context: int) -> None:
        slots = [Slot(node, 0) for node in range(nodes.placement.nodes)]
        self._workers: WorkerGroup[SFTWorker] = nodes.workers("examples", slots, compute=False)
        self._starting = [
            self._workers.build(node, SFTWorker, config, folder, context)
            for node, folder in enumerate(nodes.model_folders)
        ]

    def wait_until_ready(self) -> None:
        self._workers.wait(self._starting)

    def submit(self, prompts: Mapping[int, Prompt]) -> list[Call[Batch]]:
        """`prompts` are by their groups' ids."""
        shares = torch.tensor(list(prompts)).chunk(len(self._workers))
        return [
            self._workers.submit(rank, SFTWorker.prepare, {g: prompts[g] for g in groups.tolist()})
            for rank, groups in enumerate(shares)
        ]

    def collect(self, calls: Sequence[Call[Batch]]) -> Batch:
        return Batch.cat(self._workers.wait(calls))


class DatasetSource:
    """The data's own answers. Each step's rows are tokenised while the step before it trains."""

    def __init__(
        self,
        config: Config,
        cursors: Mapping[str, PromptCursor],
        workers: ExampleWorkers,
        start: Mapping[str, Position],
    ) -> None:
        """The mappings are by task."""
        self._cursors, self._workers, self._last_step = cursors, workers, config.run.steps
        self._mix = TaskMix(config.task_weights, config.rollout.prompts_per_step)
        self.positions = {task: start.get(task, Position()) for task in config.task_weights}
        self.sampling_metrics: dict[str, float] = {}
        self._ahead: list[Call[Batch]] = []

    def draw(self, step: int, version: int, timer: Timer, *, whole: bool) -> Iterator[tuple[Batch, bool]]:
        with timer("rollout"):
            batch = self._workers.collect(self._ahead or self._submit(step))
            self.positions = {task: Position(self._places(task, step).stop) for task in self.positions}
            self._ahead = self._submit(step + 1) if step < self._last_step else []
        yield batch, True

    def refresh(self, version: int, timer: Timer, *, changed: bool) -> None:
        """No engine needs the weights."""

    def metrics(self, seconds: float) -> dict[str, float]:
        return {}

    def _places(self, task: str, step: int) -> range:
        """In the task's stream, of the step that comes next."""
        first = self.positions[task].prompts
        return range(first, first + self._mix.prompts(task, step))

    def _submit(self, step: int) -> list[Call[Batch]]:
        prompts = {
            place * len(self.positions) + number: self._cursors[task].at(place)
            for number, task in enumerate(self.positions)
            for place in self._places(task, step)
        }
        return self._workers.submit(prompts)


class LossValidator:
    """The training loss, on the validation rows."""

    def __init__(
        self,
        config: Config,
        prompts: Sequence[Prompt],
        workers: ExampleWorkers,
        actor: TrainerGroup,
        tokens: WorkerGroup[TokenWorker],
    ) -> None:
        self._prompts, self._workers, self._tokens = prompts, workers, tokens
        self._actor = TrainerGroup(config, actor.role, actor.workers)  # its work counts towards no step
        self._size = max(_VALIDATION_ROWS, config.rollout.prompts_per_step)

    def validate(self, step: int = 0) -> dict[str, float]:
        totals: dict[str, torch.Tensor] = {}  # by the prefix of the metric: the loss, and its tokens
        left_out = 0
        for first in range(0, len(self._prompts), self._size):
            prompts = dict(enumerate(self._prompts[first : first + self._size], first))
            batch = self._workers.collect(self._workers.submit(prompts))
            scored = batch.loss_multiplier > 0
            logprobs = self._tokens.call_one(
                0, TokenWorker.sum_tokens, batch, self._actor.logprobs(batch, scored)
            )
            sums = torch.stack([-logprobs, batch.response_mask.sum()], 1) * batch.loss_multiplier[:, None]
            for prefix, rows in rows_by_task(batch).items():
                totals[prefix] = totals.get(prefix, 0) + sums[rows].sum(0)
            left_out += sum(prompts[group].loss_multiplier > 0 for group in batch.group[~scored].tolist())
        if left_out:
            log.warning("%d validation rows are over the length limit and were not scored", left_out)
        losses = {f"{prefix}val/loss": loss / tokens for prefix, (loss, tokens) in totals.items()}
        return {name: float(loss) for name, loss in losses.items() if loss.isfinite()}
