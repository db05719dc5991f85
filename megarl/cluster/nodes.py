"""Reserves a run's nodes, and starts worker groups on them."""

import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megarl.algorithms import load_objective
from megarl.algorithms.roles import frozen_models
from megarl.algorithms.streaming import why_not_streamed
from megarl.cluster.fetching import fetch_model
from megarl.cluster.host import Host, Node
from megarl.cluster.placement import Placement, Slot, order_by_address
from megarl.cluster.role_variables import for_ray
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import Config
from megarl.config.schema.frozen_models import naming_model
from megarl.errors import InputError

_RESERVATION_SECONDS = 30  # for the GPUs of a run that has just ended to come free


def count_gpus_per_node(config: Config) -> int:
    """As configured, or else what the nodes have. With an address, Ray must be running."""
    cluster = config.cluster
    if cluster.gpus_per_node is not None:
        return cluster.gpus_per_node
    if cluster.address is None:
        import torch

        return torch.cuda.device_count()
    counts = gpu_counts()
    return counts[: cluster.nodes][-1] or counts[0]


def gpu_counts() -> list[int]:
    """Of the cluster's living nodes, the largest first."""
    import ray

    return sorted(
        (int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]), reverse=True
    )


class Nodes:
    """A placement group with a bundle a node. Its host holds the GPUs; workers pick theirs by slot."""

    def __init__(
        self, config: Config, placement: Placement, logs: Path, *, engines_start_empty: bool = False
    ) -> None:
        import ray

        self.placement, self.logs, self._config = placement, logs, config
        self._groups: list[WorkerGroup[Any]] = []
        gpus = [placement.gpus_on(node) for node in range(placement.nodes)]
        bundles = [{"CPU": 0.01} | ({"GPU": count} if count else {}) for count in gpus]
        needs, present = f"cluster.nodes: the run needs {len(gpus)} nodes and {sum(gpus)} GPUs", gpu_counts()
        if len(present) < len(gpus) or any(map(operator.gt, sorted(gpus, reverse=True), present)):
            raise InputError(f"{needs}, and the cluster has {len(present)} nodes and {sum(present)} GPUs")
        self._reservation = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
        if not self._reservation.wait(_RESERVATION_SECONDS):
            ray.util.remove_placement_group(self._reservation)
            raise InputError(f"{needs}, and only {ray.available_resources().get('GPU', 0):g} GPUs are free")
        self._bundles = order_by_address(self._bundle_addresses(), gpus)  # by node
        specs = [self._options(node, {}) | {"num_gpus": count} for node, count in enumerate(gpus)]
        self.hosts: WorkerGroup[Host] = self._group("host", specs)
        self.nodes: list[Node] = []
        self.model_folders: list[Path] = []
        self.frozen_folders: dict[str, list[Path]] = {}  # by role, and likewise one for each node
        # Then they read no weights, and wait for the actor's.
        self.engines_start_empty = engines_start_empty
        self._role_envs: dict[tuple[str, int], dict[str, str]] = {}  # by role and node

    def start(self, status: Callable[[str], None] = lambda _: None) -> None:
        self.hosts.wait([self.hosts.build(node, Host) for node in range(len(self.hosts))])
        self.nodes = self.hosts.call(Host.describe)
        self.hosts.call(Host.check_references, self._config.cluster.env)
        if path := self._config.model.path:
            training = {slot.node for slots in self.placement.trainers.values() for slot in slots}
            weights = [node in training or not self.engines_start_empty for node in range(len(self.nodes))]
            self.model_folders = fetch_model(self.hosts, path, weights, self._config.cluster.timeout, status)
        for role, slots in self.placement.frozen.items():
            path, patience = str(frozen_models(self._config)[role].model.path), self._config.cluster.timeout
            weights = [any(slot.node == node for slot in slots) for node in range(len(self.nodes))]
            with naming_model(role):
                self.frozen_folders[role] = fetch_model(self.hosts, path, weights, patience, status)

    def start_workers(
        self, role: str, slots: Sequence[Slot], *, uses_devices: bool, max_concurrency: int = 1
    ) -> WorkerGroup[Any]:
        """A worker at each slot. Those that compute see all of their node's GPUs, as NCCL needs.

        Each takes so many `calls` at a time.
        """
        idle = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        envs = [self.device_env(role, slot.node, slots) if uses_devices else idle for slot in slots]
        specs = [self._options(slot.node, env) for slot, env in zip(slots, envs, strict=True)]
        return self._group(role, [spec | {"max_concurrency": max_concurrency} for spec in specs])

    def device_env(self, role: str, node: int, role_slots: Sequence[Slot]) -> dict[str, str]:
        """A role's processes divide the cores, as roles take turns; all do if they run side by side."""
        if (role, node) not in self._role_envs:  # only the role's own nodes need have its variables
            self._role_envs[role, node] = self.hosts.call_one(node, Host.role_env, self._config, role)
        sharing = sum(slot.node == node for slot in role_slots)
        runs_ahead = self._config.rollout.max_staleness and not self._config.cluster.colocate
        overlaps = runs_ahead or why_not_streamed(self._config) is None
        if self.placement.trainers and overlaps and load_objective(self._config).samples_responses:
            sharing *= 2
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(self.nodes[node].gpus),
            "OMP_NUM_THREADS": str(max(1, self.nodes[node].cores // sharing)),
            **self.nodes[node].network,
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

    def _group(self, role: str, specs: list[dict[str, Any]]) -> WorkerGroup[Any]:
        self._groups.append(WorkerGroup(role, specs, self.logs, self._config.cluster.timeout))
        return self._groups[-1]

    def _options(self, node: int, own: dict[str, str]) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        env = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"} | self._config.cluster.env | own
        return {
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._reservation, self._bundles[node]),
            "runtime_env": {"env_vars": for_ray(env)},
        }
