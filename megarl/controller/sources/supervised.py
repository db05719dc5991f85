"""A data set's own answers as the source, for supervised fine-tuning, and the loss on held-out ones."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import torch

from megarl.batch import Batch
from megarl.chat.images import ImageStore
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.controller.sources.prompt_files import (
    PromptFileSource,
    make_cursors,
    prompts_of_task,
    require_training_files,
)
from megarl.controller.sources.source import Inputs, ModelInfo, SourceData
from megarl.controller.startup import Startup
from megarl.controller.timing import Timer
from megarl.controller.trainer_group import TrainerGroup
from megarl.data import Position, Prompt, PromptCursor, TaskMix
from megarl.data.dataset import PromptDataset, load_prompts
from megarl.metrics.batch_metrics import rows_by_task
from megarl.models.file_checks import check_tokenizer
from megarl.rollout.image_support import read_image_support
from megarl.rollout.sft_checks import check_sft_rows
from megarl.rollout.sft_rows import SFTRowBuilder
from megarl.rollout.template_checks import check_chat_template
from megarl.runs.resuming import StartPoint
from megarl.runs.run_folder import RunFolder
from megarl.workers.sft_worker import SFTWorker
from megarl.workers.token_worker import TokenWorker

log = logging.getLogger(__name__)

_VALIDATION_ROWS = 1024  # in one pass, unless a step has more


class SFTWorkers:
    """The workers that template and tokenise the rows, one on each node."""

    def __init__(self, config: Config, nodes: Nodes, context: int) -> None:
        slots = [Slot(node, 0) for node in range(nodes.placement.nodes)]
        self._workers: WorkerGroup[SFTWorker] = nodes.start_workers("examples", slots, uses_devices=False)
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


class SupervisedSource(PromptFileSource):
    """Each step's rows are tokenised while the step before it trains."""

    def __init__(
        self,
        config: Config,
        cursors: Mapping[str, PromptCursor],
        workers: SFTWorkers,
        start: Mapping[str, Position],
    ) -> None:
        """The mappings are by task."""
        self._cursors, self._workers, self._last_step = cursors, workers, config.run.steps
        self._mix = TaskMix(config.task_weights, config.rollout.prompts_per_step)
        self.positions = {task: start.get(task, Position()) for task in config.task_weights}
        self.sampling_metrics = {}
        self._ahead: list[Call[Batch]] = []

    @classmethod
    def load_files(
        cls, config: Config, key: str, files: Sequence[str], images: ImageStore | None = None
    ) -> PromptDataset:
        return load_prompts(files, config.data, key=key, supervised=True, images=images)

    @classmethod
    def read_data(cls, config: Config, model: ModelInfo) -> SourceData:
        require_training_files(config)
        check_tokenizer(model.files, model.architecture)
        for task, task_config in config.task_configs.items():
            with naming_task(task):
                check_chat_template(model.files, task_config.data)
        images = read_image_support(model.files, config.model)
        data = cls.read_tasks(config, images)
        for task, task_config in config.task_configs.items():
            with naming_task(task):
                check_chat_template(model.files, task_config.data, prompts_of_task(data, task), images=images)
                builder = SFTRowBuilder(model.files, task_config.data, images=images)
                check_sft_rows(builder, prompts_of_task(data, task))
        return data

    @classmethod
    def start(cls, startup: Startup, inputs: Inputs, folder: RunFolder, start: StartPoint) -> Self:
        config = startup.config
        startup.prepare_training(folder)
        startup.launch_ranks()
        workers = SFTWorkers(config, startup.nodes, inputs.model.architecture.context[0])
        startup.build_trainers(start.checkpoint)
        workers.wait_until_ready()
        source = cls(config, make_cursors(config, inputs.data), workers, start.progress.positions)
        if held_out := inputs.data.validation:
            source.validator = LossValidator(
                config, held_out, workers, startup.trainers[0], startup.token_worker
            )
        return source

    def generate(
        self, step: int, weight_version: int, timer: Timer, *, whole: bool
    ) -> Iterator[tuple[Batch, bool]]:
        with timer("rollout"):
            batch = self._workers.collect(self._ahead or self._submit(step))
            self.positions = {
                task: Position(self._next_positions(task, step).stop) for task in self.positions
            }
            self._ahead = self._submit(step + 1) if step < self._last_step else []
        yield batch, True

    def _next_positions(self, task: str, step: int) -> range:
        """The positions, in the task's endless stream of rows, that the next step takes."""
        first = self.positions[task].prompts
        return range(first, first + self._mix.prompts(task, step))

    def _submit(self, step: int) -> list[Call[Batch]]:
        prompts = {
            position * len(self.positions) + number: self._cursors[task].at(position)
            for number, task in enumerate(self.positions)
            for position in self._next_positions(task, step)
        }
        return self._workers.submit(prompts)


class LossValidator:
    """The training loss, on the validation rows."""

    def __init__(
        self,
        config: Config,
        prompts: Sequence[Prompt],
        workers: SFTWorkers,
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
