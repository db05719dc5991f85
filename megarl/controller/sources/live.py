"""Live rollouts as the source: engines sample with the actor's weights, and rollout workers grade.

The buffer decides which prompts are sampled when, and the dispatcher on which engine: see `rollout/schedule`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from megarl.algorithms import load_objective
from megarl.batch import Batch
from megarl.chat.images import ImageStore
from megarl.cluster.runtime import own_node_address
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.controller.grading_failures import GradingCheck
from megarl.controller.rollout_workers import RolloutWorkers
from megarl.controller.sources.prompt_files import (
    PromptFileSource,
    make_cursors,
    prompts_of_task,
    require_training_files,
)
from megarl.controller.sources.source import Inputs, ModelInfo, SourceData
from megarl.controller.startup import Startup
from megarl.controller.timing import Timer
from megarl.controller.validation import RolloutValidator
from megarl.data.curriculum import load_sampler
from megarl.data.dataset import PromptDataset
from megarl.engines.engine_checks import check_engine
from megarl.engines.engine_group import EngineGroup
from megarl.engines.external_servers import check_can_reach_actor
from megarl.engines.lora_serving import served_lora
from megarl.engines.server_args import can_start_empty
from megarl.errors import InputError, RunError, WorkerLost
from megarl.metrics.batch_metrics import dynamic_sampling_metrics, reward_metrics
from megarl.metrics.engine_metrics import engine_metrics
from megarl.models.file_checks import check_tokenizer
from megarl.rewards.settings import check_node
from megarl.rollout import plugin_checks
from megarl.rollout.image_support import read_image_support
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher
from megarl.rollout.template_checks import check_chat_template
from megarl.runs.resuming import StartPoint
from megarl.runs.run_folder import RunFolder
from megarl.sync.adapter_sync import AdapterSync
from megarl.sync.broadcast_sync import BroadcastSync
from megarl.sync.colocated_sync import ColocatedSync, release_memory_occupation
from megarl.sync.weight_sync import WeightSync


class LiveSource(PromptFileSource):
    weight_sync: WeightSync

    def __init__(
        self,
        config: Config,
        buffer: Buffer,
        workers: RolloutWorkers,
        engines: EngineGroup,
        weight_sync: WeightSync,
        validator: RolloutValidator | None = None,
    ) -> None:
        self.weight_sync = weight_sync
        self.validator = validator
        self.positions = buffer.positions
        self.sampling_metrics = {}
        self._config = config
        self._buffer = buffer
        self._workers = workers
        self._engines = engines
        self._grading_check = GradingCheck(config)

    @classmethod
    def load_files(
        cls, config: Config, key: str, files: Sequence[str], images: ImageStore | None = None
    ) -> PromptDataset:
        return plugin_checks.load_checked_prompts(config, key, files, images)

    @classmethod
    def read_data(cls, config: Config, model: ModelInfo) -> SourceData:
        require_training_files(config)
        return _read_and_check(config, model, train=True)

    @classmethod
    def describe_data(cls, config: Config) -> tuple[Config, list[str]]:
        for task, task_config in config.task_configs.items():
            with naming_task(task):
                load_sampler(task_config.data)
                if task_config.reward.function or task_config.rollout.has_turns:
                    plugin_checks.check_plugins(task_config)
        return super().describe_data(config)

    @classmethod
    def start(cls, startup: Startup, inputs: Inputs, folder: RunFolder, start: StartPoint) -> Self:
        config, colocate = startup.config, startup.config.cluster.colocate
        check_can_reach_actor(config.rollout.urls, own_node_address())
        # An engine that is sent only LoRA adapters must read the frozen model itself.
        start_empty = can_start_empty(config) and not served_lora(config, inputs.model.architecture)
        startup.prepare_training(folder, engines_start_empty=start_empty)
        startup.launch_ranks()
        engines, workers = _launch_engines(startup, inputs.model, start.progress.step)

        sync_class: type[WeightSync] = ColocatedSync if colocate else BroadcastSync
        if engines.adapter:
            sync_class = AdapterSync
        sync = sync_class(startup.ranks["actor"], engines, startup.nodes.placement, config.actor.pp)
        dispatcher = Dispatcher(workers, sync.replace_dead_engines, config.cluster.timeout)
        buffer = Buffer(config, make_cursors(config, inputs.data), dispatcher, start.progress.positions)

        if colocate:
            # The engines go first, because they size their KV caches by the memory that is free.
            _wait_for_engines(startup, workers)
            release_memory_occupation(engines)
            startup.build_trainers(start.checkpoint)
        else:
            startup.build_trainers(start.checkpoint, while_waiting=buffer.poll)
            _wait_for_engines(startup, workers)

        startup.status("sending the actor's weights to the engines")
        if config.rollout.urls:
            startup.engine_stack.callback(sync.disconnect)
        sync.connect()
        sync.update_weights(start.progress.weight_version)
        held_out = inputs.data.validation
        validator = RolloutValidator(config, held_out, dispatcher) if held_out else None
        return cls(config, buffer, workers, engines, sync, validator)

    def generate(
        self, step: int, weight_version: int, timer: Timer, *, whole: bool
    ) -> Iterator[tuple[Batch, bool]]:
        self.sampling_metrics = {}
        with timer("rollout"):
            self._workers.take_activities()  # those of a validation, which are not this step's
            self._buffer.begin(step)
        is_last = False
        while not is_last:
            with timer("rollout"):
                groups = sorted(self._buffer.take(whole=whole), key=lambda group: int(group.group[0]))
                part = Batch.cat(groups) if groups else self._buffer.used[0].select([])
                self._check_staleness(part, weight_version)
                is_last = self._buffer.is_complete
                if is_last:
                    self._end_sampling()
            self.positions = self._buffer.positions
            yield part, is_last

    def finish_step(self, batch: Batch) -> None:
        self.sampling_metrics |= self._buffer.record_outcomes(batch)

    def performance_metrics(self, step_seconds: float) -> dict[str, float]:
        metrics = engine_metrics(self._workers.take_activities(), step_seconds)
        return metrics | {"sync/bytes": self.weight_sync.bytes_sent}

    def _end_sampling(self) -> None:
        sampled = Batch.cat(self._buffer.used)  # with the groups that dynamic sampling dropped
        self._engines.restarts_in_a_row = 0  # a batch came through, so `cluster.max_restarts` counts afresh
        self._grading_check.check(sampled)
        self.sampling_metrics |= reward_metrics(sampled, load_objective(self._config).metric_groups)
        if self._config.algorithm.dynamic_sampling:
            dropped = [int(group.group[0]) for group in self._buffer.dropped]
            self.sampling_metrics |= dynamic_sampling_metrics(sampled, dropped)
        self.weight_sync.release_engine_memory()

    def _check_staleness(self, batch: Batch, weight_version: int) -> None:
        staleness = weight_version - batch.weight_version[batch.response_ids.lengths > 0]
        if not len(staleness):
            return
        if staleness.max() > self._config.rollout.max_staleness or staleness.min() < 0:
            raise RunError("an engine sampled with other weights than it was given; is it shared?")
        in_earlier_parts = self.sampling_metrics.get("rollout/staleness", 0)
        self.sampling_metrics["rollout/staleness"] = max(int(staleness.max()), in_earlier_parts)


def read_evaluation_data(config: Config, model: ModelInfo) -> SourceData:
    if not any(task_config.data.validation for task_config in config.task_configs.values()):
        raise InputError("data.validation: is required")
    return _read_and_check(config, model, train=False)


def start_evaluation(startup: Startup, inputs: Inputs, logs: Path) -> RolloutValidator:
    """Starts engines that read the model from disk, and no trainer."""
    startup.prepare_evaluation(logs)
    engines, workers = _launch_engines(startup, inputs.model, first_step=0)
    _wait_for_engines(startup, workers)

    def replace_lost_engines() -> None:
        if lost := engines.find_dead():
            engines.replace(lost)

    dispatcher = Dispatcher(workers, replace_lost_engines, startup.config.cluster.timeout)
    return RolloutValidator(startup.config, inputs.data.validation, dispatcher)


def _read_and_check(config: Config, model: ModelInfo, *, train: bool) -> SourceData:
    """The quick checks come first, since reading the prompts may take minutes."""
    check_tokenizer(model.files, model.architecture)
    for task, task_config in config.task_configs.items():
        with naming_task(task):
            if load_objective(task_config).needs_reward or not train:
                plugin_checks.check_plugins(task_config)
            load_sampler(task_config.data)
            check_chat_template(model.files, task_config.data)
    if config.cluster.address is None:  # otherwise this node may not grade; those that do check themselves
        check_node(config)
    check_engine(config, model.architecture, train=train)
    images = read_image_support(model.files, config.model)
    data = LiveSource.read_tasks(config, images, train=train)
    for task, task_config in config.task_configs.items():
        with naming_task(task):
            has_agent = bool(task_config.rollout.agent)
            check_chat_template(
                model.files, task_config.data, prompts_of_task(data, task), has_agent=has_agent, images=images
            )
    return data


def _launch_engines(
    startup: Startup, model: ModelInfo, first_step: int
) -> tuple[EngineGroup, RolloutWorkers]:
    engines = EngineGroup(startup.config, startup.nodes, first_step)
    startup.engine_stack.callback(engines.stop)
    # When a worker is lost and an engine has died, the engine is the likely cause, so its error is raised.
    startup.engine_stack.push(lambda error, *_: engines.check_alive() if error is WorkerLost else None)
    return engines, RolloutWorkers(startup.config, startup.nodes, engines, model.frozen_context)


def _wait_for_engines(startup: Startup, workers: RolloutWorkers) -> None:
    startup.status("waiting for SGLang")
    workers.wait_until_ready()
