"""Starts a run's workers side by side. They need Ray to be running, and stop when the `stack` closes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from megarl.cluster.nodes import Nodes, count_gpus_per_node
from megarl.cluster.placement import Slot, place
from megarl.cluster.runtime import own_address
from megarl.cluster.workers import Call, WorkerGroup
from megarl.config import Config
from megarl.controller.buffer import Buffer
from megarl.controller.checkpoints import Progress
from megarl.controller.dispatcher import Dispatcher
from megarl.controller.folder import RunFolder
from megarl.controller.healing import Healer
from megarl.controller.inputs import Inputs
from megarl.controller.objective import Objective, Reinforcement
from megarl.controller.recorder import Recorder
from megarl.controller.samplers import RolloutWorkers
from megarl.controller.sources import LiveSource, RecordedSource, Source
from megarl.controller.trainers import TrainerGroup
from megarl.controller.validation import Validator
from megarl.data import PromptCursor
from megarl.engines.fleet import Engines, check_within_reach
from megarl.engines.server import can_start_empty
from megarl.errors import WorkerLost
from megarl.sync.coordinator import ColocatedSync, WeightSync
from megarl.workers.tokens import TokenWorker
from megarl.workers.trainer import TrainerWorker


@dataclass(frozen=True)
class Crew:
    """What the loop works with."""

    source: Source
    objective: Objective
    trainers: list[TrainerGroup]
    recorder: Recorder
    validator: Validator | None

    @property
    def actor(self) -> TrainerGroup:
        return self.trainers[0]

    @property
    def critic(self) -> TrainerGroup | None:
        return self.trainers[1] if len(self.trainers) > 1 else None


class Startup:
    def __init__(
        self, config: Config, inputs: Inputs, stack: ExitStack, status: Callable[[str], None]
    ) -> None:
        self._config, self._inputs, self._stack, self._status = config, inputs, stack, status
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
        if recorded is None:
            check_within_reach(config.rollout.urls, own_address())
        nodes = self._reserve(folder.logs, train=True)
        tokens: WorkerGroup[TokenWorker] = nodes.workers("tokens", [Slot(0, 0)], compute=False)
        building = tokens.build(0, TokenWorker, config, folder.write_rollouts)
        source: Source
        if recorded is None:
            source, trainers, validator = self._start_live(nodes, progress, checkpoint)
        else:
            self._launch_ranks(nodes)
            trainers = self._build_trainers(nodes, checkpoint, meanwhile=None)
            source, validator = RecordedSource(recorded), None
        tokens.wait([building])
        recorder = Recorder(tokens)
        self._stack.push(lambda error, *_: recorder.close(error))
        return Crew(source, Reinforcement(config, tokens), trainers, recorder, validator)

    def _start_live(
        self, nodes: Nodes, progress: Progress, checkpoint: Path | None
    ) -> tuple[Source, list[TrainerGroup], Validator | None]:
        config, colocate = self._config, self._config.cluster.colocate
        engines, workers = self._launch_engines(nodes, progress.step)
        self._launch_ranks(nodes)
        kind = ColocatedSync if colocate else WeightSync
        sync = kind(self._ranks["actor"], engines, nodes.placement, config.actor.pp)
        healer = Healer(engines, sync)
        dispatcher = Dispatcher(workers, healer.heal, config.cluster.timeout)
        cursors = {
            task: PromptCursor(prompts, config.run.seed, config.for_task(task).data.shuffle)
            for task, prompts in self._inputs.train.items()
        }
        buffer = Buffer(config, cursors, dispatcher, progress.positions)

        if colocate:
            self._wait_for_engines(workers)  # they size their caches by the memory that is free
            ColocatedSync.release(engines)
        trainers = self._build_trainers(nodes, checkpoint, meanwhile=None if colocate else buffer.tend)
        if not colocate:
            self._wait_for_engines(workers)
        self._status("sending the actor's weights to the engines")
        if config.rollout.urls:
            self._stack.callback(sync.disconnect)
        sync.connect()
        sync.push(progress.weight_version)
        validator = (
            Validator(config, self._inputs.validation, dispatcher) if self._inputs.validation else None
        )
        return LiveSource(config, buffer, workers, engines, sync, healer), trainers, validator

    def _reserve(self, logs: Path, *, train: bool) -> Nodes:
        config = self._config
        placement = place(config, count_gpus_per_node(config), train=train)
        nodes = Nodes(config, placement, logs, engines_start_empty=train and can_start_empty(config))
        self._stack.callback(nodes.stop)
        self._status("fetching the model")
        nodes.start(self._status)
        return nodes

    def _launch_engines(self, nodes: Nodes, first_step: int) -> tuple[Engines, RolloutWorkers]:
        engines = Engines(self._config, nodes, first_step)
        self._stack.callback(engines.stop)
        # Where an engine has died, that is the likely cause of a failure.
        self._stack.push(lambda kind, *_: engines.check_alive() if kind is WorkerLost else None)
        return engines, RolloutWorkers(self._config, nodes, engines)

    def _wait_for_engines(self, workers: RolloutWorkers) -> None:
        self._status("waiting for SGLang")
        workers.wait_until_ready()

    def _launch_ranks(self, nodes: Nodes) -> None:
        for role, slots in nodes.placement.trainers.items():
            ranks = self._ranks[role] = nodes.workers(role, slots, compute=True)
            self._imports[role] = [ranks.build(rank, TrainerWorker, s.index) for rank, s in enumerate(slots)]

    def _build_trainers(
        self, nodes: Nodes, checkpoint: Path | None, meanwhile: Callable[[], None] | None
    ) -> list[TrainerGroup]:
        trainers = []
        for role, ranks in self._ranks.items():
            self._status(f"building the {role} on {len(ranks)} Megatron rank(s)")
            ranks.wait(self._imports[role])
            trainers.append(TrainerGroup(self._config, role, ranks, meanwhile))
            folders = [nodes.model_folders[slot.node] for slot in nodes.placement.trainers[role]]
            self._status(f"the {role} runs on {trainers[-1].start(folders)}")
            if checkpoint:
                self._status(f"loading the {role} from {checkpoint}")
                ranks.call(TrainerWorker.load, checkpoint / role)
        return trainers
