"""Reserves a run's nodes, downloads the model to them, and starts worker groups on them."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megarl.algorithms import load_objective
from megarl.algorithms.roles import frozen_models
from megarl.algorithms.streaming import why_not_streamed
from megarl.cluster.host import Host, Node
from megarl.cluster.placement import Placement, Slot, order_by_address
from megarl.cluster.role_variables import to_ray_env_vars
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import Config
from megarl.config.schema.frozen_models import naming_model
from megarl.errors import InputError, RunError

_RESERVATION_SECONDS = 30  # for the GPUs of a run that has just ended to come free
_PROGRESS_SECONDS = 30.0  # between two reports of a download's progress


def count_gpus_per_node(config: Config) -> int:
    """Returns `cluster.gpus_per_node`, or else how many GPUs the nodes have.

    With a `cluster.address`, Ray must be running.
    """
    cluster = config.cluster
    if cluster.gpus_per_node is not None:
        return cluster.gpus_per_node
    if cluster.address is None:
        import torch

        return torch.cuda.device_count()
    counts = gpu_counts()
    # The run uses the largest nodes, and the smallest of those decides, unless it has no GPU at all.
    return counts[: cluster.nodes][-1] or counts[0]


def gpu_counts() -> list[int]:
    """Returns the number of GPUs on each living node of the cluster, the largest first."""
    import ray

    return sorted(
        (int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]), reverse=True
    )


def download_model(
    hosts: WorkerGroup[Host],
    path: str,
    needs_weights: Sequence[bool],
    timeout: float,
    status: Callable[[str], None],
) -> list[Path]:
    """Returns the model's folder on each node. Only nodes marked in `needs_weights` get the weights.

    The download may take any time, but fails if no bytes arrive for `timeout` seconds.
    """
    calls = [hosts.submit(node, Host.begin_download, path, needs) for node, needs in enumerate(needs_weights)]
    hosts.wait(calls)
    total = 0
    last_progress = time.monotonic()
    while True:
        downloads = hosts.call(Host.wait_for_download, min(_PROGRESS_SECONDS, timeout / 2))
        folders = [download.folder for download in downloads if download.folder]
        if len(folders) == len(downloads):
            return folders
        # Progress is summed over the nodes, because those that share a cache wait for one of them.
        size = sum(download.bytes_so_far for download in downloads)
        if size > total:
            total = size
            last_progress = time.monotonic()
        elif time.monotonic() - last_progress > timeout:
            raise RunError(
                f"model.path: the download of {path} has made no progress for {timeout:g} s "
                "(cluster.timeout); check that the nodes can reach the hub, or give a local folder"
            )
        status(
            f"fetching the model: {total / 1e9:.1f} GB so far; "
            f"{len(folders)} of {len(downloads)} nodes have it"
        )


class Nodes:
    """A run's nodes, reserved as a Ray placement group with one bundle for each node.

    To Ray, a node's GPUs all belong to its host. The other workers ask for none, and use that of their slot.
    """

    def __init__(
        self, config: Config, placement: Placement, logs: Path, *, engines_start_empty: bool = False
    ) -> None:
        self.placement = placement
        self.logs = logs
        # If so, the engines read no weights from disk, and get their first ones from the actor.
        self.engines_start_empty = engines_start_empty
        self._config = config
        self._groups: list[WorkerGroup[Any]] = []
        self._role_envs: dict[tuple[str, int], dict[str, str]] = {}  # by role and node

        gpus = [placement.gpus_on(node) for node in range(placement.nodes)]
        self._reservation = _reserve(gpus)
        self._bundles = order_by_address(self._bundle_addresses(), gpus)  # by node
        specs = [self._actor_options(node, {}) | {"num_gpus": count} for node, count in enumerate(gpus)]
        self.hosts: WorkerGroup[Host] = self._start_group("host", specs)

        # `start` fills these in. Each list has an entry for each node.
        self.nodes: list[Node] = []
        self.model_folders: list[Path] = []
        self.frozen_folders: dict[str, list[Path]] = {}  # by role: the teacher, the reference

    def start(self, status: Callable[[str], None] = lambda _: None) -> None:
        """Waits for the hosts, and downloads the run's models to them."""
        self.hosts.wait([self.hosts.build(node, Host) for node in range(len(self.hosts))])
        self.nodes = self.hosts.call(Host.describe)
        self.hosts.call(Host.check_references, self._config.cluster.env)
        # Rewards run beside each engine, or on the first node if the engines are not the run's own.
        grading = {slots[0].node for slots in self.placement.engines} or (
            {0} if self._config.rollout.urls else ()
        )
        self.hosts.wait([self.hosts.submit(node, Host.check_rewards, self._config) for node in grading])
        timeout = self._config.cluster.timeout
        if path := self._config.model.path:
            training = {slot.node for slots in self.placement.trainers.values() for slot in slots}
            weights = [node in training or not self.engines_start_empty for node in range(len(self.nodes))]
            self.model_folders = download_model(self.hosts, path, weights, timeout, status)
        for role, slots in self.placement.frozen.items():
            path = str(frozen_models(self._config)[role].model.path)
            weights = [any(slot.node == node for slot in slots) for node in range(len(self.nodes))]
            with naming_model(role):
                self.frozen_folders[role] = download_model(self.hosts, path, weights, timeout, status)

    def start_workers(
        self, role: str, slots: Sequence[Slot], *, uses_devices: bool, max_concurrency: int = 1
    ) -> WorkerGroup[Any]:
        """Starts a worker at each slot, which runs up to `max_concurrency` calls at a time.

        With `uses_devices`, a worker sees all of its node's GPUs, as NCCL needs. Otherwise it sees none.
        """
        no_devices = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        specs = []
        for slot in slots:
            env = self.device_env(role, slot.node, slots) if uses_devices else no_devices
            specs.append(self._actor_options(slot.node, env) | {"max_concurrency": max_concurrency})
        return self._start_group(role, specs)

    def device_env(self, role: str, node: int, role_slots: Sequence[Slot]) -> dict[str, str]:
        """Returns the environment of a role's processes on a node: GPUs, threads, and the role's variables.

        The role's processes divide the node's cores among them. If generation and training run at the same
        time, and do not take turns, they divide only half of the cores.
        """
        if (role, node) not in self._role_envs:  # only the role's own nodes need to have its variables
            self._role_envs[role, node] = self.hosts.call_one(node, Host.role_env, self._config, role)
        sharing = sum(slot.node == node for slot in role_slots)
        runs_ahead = self._config.rollout.max_staleness and not self._config.cluster.colocate
        overlaps = runs_ahead or why_not_streamed(self._config) is None
        if self.placement.trainers and overlaps and load_objective(self._config).samples_responses:
            sharing *= 2
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(self.nodes[node].gpus),
            "OMP_NUM_THREADS": str(max(1, self.nodes[node].cores // sharing)),
            **self.nodes[node].network_env,
        } | self._role_envs[role, node]

    def stop(self) -> None:
        import ray

        for group in reversed(self._groups):
            group.stop()
        ray.util.remove_placement_group(self._reservation)

    def _bundle_addresses(self) -> list[str]:
        import ray

        addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        node_ids = ray.util.placement_group_table(self._reservation)["bundles_to_node_id"]
        return [addresses[node_ids[bundle]] for bundle in range(self.placement.nodes)]

    def _start_group(self, role: str, specs: list[dict[str, Any]]) -> WorkerGroup[Any]:
        self._groups.append(WorkerGroup(role, specs, self.logs, self._config.cluster.timeout))
        return self._groups[-1]

    def _actor_options(self, node: int, worker_env: dict[str, str]) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} | self._config.cluster.env | worker_env
        return {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._reservation, self._bundles[node]),
            "runtime_env": {"env_vars": to_ray_env_vars(env)},
        }


def _reserve(gpus: list[int]) -> Any:
    """Returns a ready placement group, with these numbers of GPUs on as many different nodes."""
    import ray

    needs = f"cluster.nodes: the run needs {len(gpus)} nodes and {sum(gpus)} GPUs"
    present = gpu_counts()
    largest_first = zip(sorted(gpus, reverse=True), present, strict=False)
    if len(present) < len(gpus) or any(needed > available for needed, available in largest_first):
        raise InputError(f"{needs}, and the cluster has {len(present)} nodes and {sum(present)} GPUs")
    bundles = [{"CPU": 0.01} | ({"GPU": count} if count else {}) for count in gpus]
    reservation = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
    if not reservation.wait(_RESERVATION_SECONDS):
        ray.util.remove_placement_group(reservation)
        free = ray.available_resources().get("GPU", 0)
        raise InputError(f"{needs}, and only {free:g} GPUs are free; wait for the jobs that hold the others")
    return reservation
