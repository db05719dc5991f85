"""Starts a run's workers side by side, and stops them."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from megarl.batch import Batch
from megarl.cluster.nodes import Nodes, count_gpus_per_node
from megarl.cluster.placement import place
from megarl.cluster.runtime import own_address
from megarl.cluster.store import ensure_stored
from megarl.config import Config
from megarl.controller.checkpoints import Progress
from megarl.controller.inputs import Inputs
from megarl.controller.sampler import Sampler
from megarl.controller.trainers import TrainerGroup
from megarl.engines.fleet import Engines, check_within_reach
from megarl.engines.server import can_start_empty
from megarl.errors import WorkerLost
from megarl.sync.coordinator import ColocatedSync, WeightSync
from megarl.workers.trainer import TrainerWorker


class Roles:
    """Needs Ray to be running. Everything that it starts is stopped when `stack` closes."""

    def __init__(
        self, config: Config, inputs: Inputs, stack: ExitStack, status: Callable[[str], None]
    ) -> None:
        self._config, self._inputs, self._stack, self._status = config, inputs, stack, status
        self._recorded = inputs.recorded
        self.trainers: list[TrainerGroup] = []
        self.sampler: Sampler | None = None
        self.sync: WeightSync | None = None
        self.backends: dict[str, str] = {}

    @property
    def actor(self) -> TrainerGroup:
        return self.trainers[0]

    @property
    def critic(self) -> TrainerGroup | None:
        return self.trainers[1] if len(self.trainers) > 1 else None

    def start(self, logs: Path, progress: Progress, checkpoint: Path | None, *, train: bool = True) -> None:
        config, stack = self._config, self._stack
        placement = place(config, count_gpus_per_node(config), train=train)
        if train and self._recorded is None:
            check_within_reach(config.rollout.urls, own_address())
        nodes = Nodes(config, placement, logs, engines_start_empty=train and can_start_empty(config))
        stack.callback(nodes.stop)
        self._status("fetching the model")
        nodes.start(self._status)

        engines = None
        if self._recorded is None:
            engines = Engines(config, nodes, progress.step)
            stack.callback(engines.stop)
            # Where an engine has died, that is the likely cause of a failure.
            stack.push(lambda kind, *_: engines.check_alive() if kind is WorkerLost else None)
            self.sampler = Sampler(config, self._inputs, nodes, engines, progress.prompts)
        self.trainers = [
            TrainerGroup(config, role, nodes.workers(role, slots, compute=True))
            for role, slots in placement.trainers.items()
        ]
        imports = [
            [
                trainer.workers.build(rank, TrainerWorker, slot.index)
                for rank, slot in enumerate(placement.trainers[trainer.role])
            ]
            for trainer in self.trainers
        ]
        if self.sampler and engines and train and config.cluster.colocate:
            self._wait_for_engines(self.sampler)  # they size their caches by the memory that is free
            ColocatedSync.release(engines)
        for trainer, calls in zip(self.trainers, imports, strict=True):
            self._status(f"building the {trainer.role} on {len(trainer.workers)} Megatron rank(s)")
            trainer.workers.wait(calls)
            slots = placement.trainers[trainer.role]
            self.backends[trainer.role] = trainer.start([nodes.model_folders[slot.node] for slot in slots])
            if checkpoint:
                self._status(f"loading the {trainer.role} from {checkpoint}")
                trainer.workers.call(TrainerWorker.load, checkpoint / trainer.role)
        if not (self.sampler and engines):
            return
        if not (train and config.cluster.colocate):
            self._wait_for_engines(self.sampler)
        if train:
            self._status("sending the actor's weights to the engines")
            kind = ColocatedSync if config.cluster.colocate else WeightSync
            self.sync = kind(self.actor.workers, engines, placement, config.actor.pp)
            if config.rollout.urls:
                stack.callback(self.sync.disconnect)
            self.sampler.heal = self.sync.heal
            self.sync.connect()
            self.sync.push(progress.weight_version)

    def next_batch(self, step: int) -> tuple[Batch, dict[str, float]]:
        if self._recorded is not None:
            self._recorded = ensure_stored(self._recorded)
            return self._recorded, {}
        assert self.sampler and self.sync
        sampled = self.sampler.sample(step)
        self.sync.yield_to_trainer()
        return sampled

    def _wait_for_engines(self, sampler: Sampler) -> None:
        self._status("waiting for SGLang")
        sampler.wait_until_ready()
