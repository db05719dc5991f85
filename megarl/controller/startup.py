"""Starts the workers that every run has. Its source adds the others, and decides the order.

Processes take long to import their libraries, so each kind is launched first and waited for later.
"""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from megarl.algorithms.roles import teacher_server
from megarl.cluster.nodes import Nodes, count_gpus_per_node
from megarl.cluster.placement import Slot, place
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.config import Config
from megarl.config.schema.frozen_models import naming_model
from megarl.controller.frozen_checks import largest_token_id
from megarl.controller.served_teacher import ServedTeacher
from megarl.controller.trainer_group import TrainerGroup
from megarl.runs.run_folder import RunFolder
from megarl.workers.token_worker import TokenWorker
from megarl.workers.trainer_worker import TrainerWorker


class Startup:
    """Ray must be running.

    The engines stop when `engine_stack` closes, and all other processes when `worker_stack` does.
    """

    nodes: Nodes  # set by `prepare_training` or `prepare_evaluation`
    token_worker: WorkerGroup[TokenWorker]  # set by `prepare_training`

    def __init__(
        self, config: Config, worker_stack: ExitStack, engine_stack: ExitStack, status: Callable[[str], None]
    ) -> None:
        self.config = config
        self.status = status  # shows a line on the terminal
        self.engine_stack = engine_stack
        self.worker_stack = worker_stack
        self.ranks: dict[str, WorkerGroup[TrainerWorker]] = {}  # by role
        self.trainers: list[TrainerGroup] = []
        self._launching_ranks: dict[str, list[Call[None]]] = {}
        self._launching_token_worker: list[Call[None]] = []

    def prepare_training(self, folder: RunFolder, *, engines_start_empty: bool = False) -> None:
        """Takes the run's GPUs, launches the token worker, and fetches the model to every node."""
        self._reserve_nodes(folder.logs, train=True, engines_start_empty=engines_start_empty)
        self._launch_token_worker(folder)
        self._fetch_models()

    def prepare_evaluation(self, logs: Path) -> None:
        """Takes the engines' GPUs, and fetches the model to every node."""
        self._reserve_nodes(logs, train=False, engines_start_empty=False)
        self._fetch_models()

    def wait_for_token_worker(self) -> None:
        self.token_worker.wait(self._launching_token_worker)

    def launch_ranks(self) -> None:
        """Starts a process for each Megatron rank of each role. They hold no model yet."""
        placement = self.nodes.placement
        for role, slots in (placement.trainers | placement.frozen).items():
            ranks = self.ranks[role] = self.nodes.start_workers(role, slots, uses_devices=True)
            self._launching_ranks[role] = [
                ranks.build(rank, TrainerWorker, slot.index) for rank, slot in enumerate(slots)
            ]

    def build_trainers(
        self, checkpoint: Path | None, while_waiting: Callable[[], None] | None = None
    ) -> None:
        """Builds the actor and the critic. `while_waiting` is called whenever their ranks are computing."""
        for role, slots in self.nodes.placement.trainers.items():
            folders = [self.nodes.model_folders[slot.node] for slot in slots]
            self.trainers.append(self._build_model(role, folders, while_waiting))
            if checkpoint:
                self.status(f"loading the {role} from {checkpoint}")
                self.ranks[role].call(TrainerWorker.load, checkpoint / role)

    def build_frozen_models(self, model_files: Path) -> dict[str, TrainerGroup | ServedTeacher]:
        """The teacher and the reference, by role. `model_files` has the actor's tokenizer."""
        models: dict[str, TrainerGroup | ServedTeacher] = {}
        for role, slots in self.nodes.placement.frozen.items():
            folders = [self.nodes.frozen_folders[role][slot.node] for slot in slots]
            with naming_model(role):
                models[role] = self._build_model(role, folders, self.trainers[0].while_waiting)
        if url := teacher_server(self.config):
            teacher = ServedTeacher(
                url, self.config.cluster.timeout, self.nodes, largest_token_id(model_files)
            )
            teacher.wait_until_ready()
            models["teacher"] = teacher
        return models

    def _reserve_nodes(self, logs: Path, *, train: bool, engines_start_empty: bool) -> None:
        placement = place(self.config, count_gpus_per_node(self.config), train=train)
        self.nodes = Nodes(self.config, placement, logs, engines_start_empty=engines_start_empty)
        self.worker_stack.callback(self.nodes.stop)

    def _launch_token_worker(self, folder: RunFolder) -> None:
        self.token_worker = self.nodes.start_workers("tokens", [Slot(0, 0)], uses_devices=False)
        self._launching_token_worker = [
            self.token_worker.build(0, TokenWorker, self.config, folder.write_rollouts)
        ]

    def _fetch_models(self) -> None:
        self.status("fetching the model")
        self.nodes.start(self.status)

    def _build_model(
        self, role: str, folders: list[Path], while_waiting: Callable[[], None] | None
    ) -> TrainerGroup:
        ranks = self.ranks[role]
        self.status(f"building the {role} on {len(ranks)} Megatron rank(s)")
        ranks.wait(self._launching_ranks[role])
        model = TrainerGroup(self.config, role, ranks, while_waiting)
        self.status(f"the {role} runs on {model.start(folders)}")
        return model
