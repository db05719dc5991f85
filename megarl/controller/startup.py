"""Starts a run's workers side by side. They need Ray to be running."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from megarl.cluster.nodes import Nodes, count_gpus_per_node
from megarl.cluster.placement import Slot, place
from megarl.cluster.runtime import own_address
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.config import Config
from megarl.config.schema.frozen_models import naming_model
from megarl.controller.engine_recovery import Healer
from megarl.controller.forward_passes import Frozen, Objective, choose_objective
from megarl.controller.frozen_checks import last_token
from megarl.controller.inputs import Inputs
from megarl.controller.recorder import Recorder
from megarl.controller.rollout_workers import RolloutWorkers
from megarl.controller.served_teacher import ServedTeacher
from megarl.controller.sources.live import LiveSource, RecordedSource, Source
from megarl.controller.sources.supervised import DatasetSource, ExampleWorkers, LossValidator
from megarl.controller.trainer_group import TrainerGroup
from megarl.controller.validation import Validator
from megarl.data import PromptCursor
from megarl.engines.fleet import Engines, check_within_reach
from megarl.engines.lora_serving import served_lora
from megarl.engines.server import can_start_empty
from megarl.errors import WorkerLost
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher
from megarl.runs.checkpoints import Progress
from megarl.runs.run_folder import RunFolder
from megarl.sync.coordinator import AdapterSync, ColocatedSync, WeightSync
from megarl.workers.token_worker import TokenWorker
from megarl.workers.trainer_worker import TrainerWorker


@dataclass(frozen=True)
class Crew:
    """What the loop works with."""

    source: Source
    objective: Objective
    trainers: list[TrainerGroup]
    recorder: Recorder
    validator: Validator | LossValidator | None
    frozen: Mapping[str, Frozen] = field(default_factory=dict)  # by role

    @property
    def megatron_models(self) -> list[TrainerGroup]:
        return [*self.trainers, *(model for model in self.frozen.values() if isinstance(model, TrainerGroup))]

    @property
    def actor(self) -> TrainerGroup:
        return self.trainers[0]

    @property
    def critic(self) -> TrainerGroup | None:
        return self.trainers[1] if len(self.trainers) > 1 else None


class Startup:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        workers: ExitStack,
        engines: ExitStack,
        status: Callable[[str], None],
    ) -> None:
        """The engines stop when the stack `engines` closes, and all other processes when `workers` does."""
        self._config, self._inputs, self._status = config, inputs, status
        self._worker_stack, self._engine_stack = workers, engines
        self._ranks: dict[str, WorkerGroup[TrainerWorker]] = {}
        self._imports: dict[str, list[Call[None]]] = {}

    def for_evaluation(self, logs: Path) -> Validator:
        nodes = self._reserve(logs, train=False)
        engines, workers = self._launch_engines(nodes, first_step=0)
        self._wait_for_engines(workers)
        dispatcher = Dispatcher(workers, Healer(engines, None).heal, self._config.cluster.timeout)
        return Validator(self._config, self._inputs.validation, dispatcher)

    def for_training(self, folder: RunFolder, progress: Progress, checkpoint: Path | None) -> Crew:
        config, recorded = self._config, self._inputs.recorded
        if config.uses_engines:
            check_within_reach(config.rollout.urls, own_address())
        nodes = self._reserve(folder.logs, train=True)
        tokens: WorkerGroup[TokenWorker] = nodes.workers("tokens", [Slot(0, 0)], compute=False)
        building = tokens.build(0, TokenWorker, config, folder.write_rollouts)
        source: Source
        validator: Validator | LossValidator | None
        if recorded is not None:
            self._launch_ranks(nodes)
            trainers = self._build_trainers(nodes, checkpoint, meanwhile=None)
            source, validator = RecordedSource(recorded), None
        elif config.is_supervised:
            source, trainers, validator = self._start_supervised(nodes, progress, checkpoint, tokens)
        else:
            source, trainers, validator = self._start_live(nodes, progress, checkpoint)
        frozen = self._build_frozen(nodes, trainers[0].meanwhile)
        tokens.wait([building])
        return Crew(source, choose_objective(config, tokens), trainers, Recorder(tokens), validator, frozen)

    def _start_supervised(
        self, nodes: Nodes, progress: Progress, checkpoint: Path | None, tokens: WorkerGroup[TokenWorker]
    ) -> tuple[Source, list[TrainerGroup], LossValidator | None]:
        config, held_out = self._config, self._inputs.validation
        self._launch_ranks(nodes)
        workers = ExampleWorkers(config, nodes, self._inputs.model.context[0])
        trainers = self._build_trainers(nodes, checkpoint, meanwhile=None)
        workers.wait_until_ready()
        validator = LossValidator(config, held_out, workers, trainers[0], tokens) if held_out else None
        return DatasetSource(config, self._cursors(), workers, progress.positions), trainers, validator

    def _start_live(
        self, nodes: Nodes, progress: Progress, checkpoint: Path | None
    ) -> tuple[Source, list[TrainerGroup], Validator | None]:
        config, colocate = self._config, self._config.cluster.colocate
        engines, workers = self._launch_engines(nodes, progress.step)
        self._launch_ranks(nodes)
        kind: type[WeightSync] = ColocatedSync if colocate else WeightSync
        if engines.adapter:
            kind = AdapterSync
        sync = kind(self._ranks["actor"], engines, nodes.placement, config.actor.pp)
        healer = Healer(engines, sync)
        dispatcher = Dispatcher(workers, healer.heal, config.cluster.timeout)
        buffer = Buffer(config, self._cursors(), dispatcher, progress.positions)

        if colocate:
            self._wait_for_engines(workers)  # they size their caches by the memory that is free
            ColocatedSync.release(engines)
        trainers = self._build_trainers(nodes, checkpoint, meanwhile=None if colocate else buffer.poll)
        if not colocate:
            self._wait_for_engines(workers)
        self._status("sending the actor's weights to the engines")
        if config.rollout.urls:
            self._engine_stack.callback(sync.disconnect)
        sync.connect()
        sync.push(progress.weight_version)
        validator = (
            Validator(config, self._inputs.validation, dispatcher) if self._inputs.validation else None
        )
        return LiveSource(config, buffer, workers, sync, healer), trainers, validator

    def _cursors(self) -> dict[str, PromptCursor]:
        return {
            task: PromptCursor(prompts, self._config.run.seed, self._config.for_task(task).data.shuffle)
            for task, prompts in self._inputs.train.items()
        }

    def _reserve(self, logs: Path, *, train: bool) -> Nodes:
        config = self._config
        placement = place(config, count_gpus_per_node(config), train=train)
        # An engine that takes adapters alone reads the frozen model itself.
        empty = train and can_start_empty(config) and not served_lora(config, self._inputs.model)
        nodes = Nodes(config, placement, logs, engines_start_empty=empty)
        self._worker_stack.callback(nodes.stop)
        self._status("fetching the model")
        nodes.start(self._status)
        return nodes

    def _launch_engines(self, nodes: Nodes, first_step: int) -> tuple[Engines, RolloutWorkers]:
        engines = Engines(self._config, nodes, first_step)
        self._engine_stack.callback(engines.stop)
        # Where an engine has died, that is the likely cause of a failure.
        self._engine_stack.push(lambda kind, *_: engines.check_alive() if kind is WorkerLost else None)
        return engines, RolloutWorkers(self._config, nodes, engines, self._inputs.frozen_context)

    def _wait_for_engines(self, workers: RolloutWorkers) -> None:
        self._status("waiting for SGLang")
        workers.wait_until_ready()

    def _launch_ranks(self, nodes: Nodes) -> None:
        for role, slots in (nodes.placement.trainers | nodes.placement.frozen).items():
            ranks = self._ranks[role] = nodes.workers(role, slots, compute=True)
            self._imports[role] = [ranks.build(rank, TrainerWorker, s.index) for rank, s in enumerate(slots)]

    def _build_trainers(
        self, nodes: Nodes, checkpoint: Path | None, meanwhile: Callable[[], None] | None
    ) -> list[TrainerGroup]:
        trainers = []
        for role, slots in nodes.placement.trainers.items():
            trainers.append(self._build(role, [nodes.model_folders[slot.node] for slot in slots], meanwhile))
            if checkpoint:
                self._status(f"loading the {role} from {checkpoint}")
                self._ranks[role].call(TrainerWorker.load, checkpoint / role)
        return trainers

    def _build_frozen(self, nodes: Nodes, meanwhile: Callable[[], None] | None) -> dict[str, Frozen]:
        models: dict[str, Frozen] = {}
        for role, slots in nodes.placement.frozen.items():
            folders = [nodes.frozen_folders[role][slot.node] for slot in slots]
            with naming_model(role):
                models[role] = self._build(role, folders, meanwhile)
        if self._config.teacher_url:
            models["teacher"] = served = ServedTeacher(
                self._config, nodes, last_token(self._inputs.model_files)
            )
            served.wait_until_ready()
        return models

    def _build(self, role: str, folders: list[Path], meanwhile: Callable[[], None] | None) -> TrainerGroup:
        """Each rank reads its folder."""
        ranks = self._ranks[role]
        self._status(f"building the {role} on {len(ranks)} Megatron rank(s)")
        ranks.wait(self._imports[role])
        model = TrainerGroup(self._config, role, ranks, meanwhile)
        self._status(f"the {role} runs on {model.start(folders)}")
        return model
