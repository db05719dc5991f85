"""Gives every rank of every role a place: a node, and a GPU on it."""

import ipaddress
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from megarl.algorithms.roles import frozen_models, trainer_configs, uses_engines
from megarl.config import Config
from megarl.config.schema.trainer import LayoutConfig
from megarl.errors import InputError


@dataclass(frozen=True)
class Slot:
    node: int
    index: int  # among the node's GPUs that the run holds; on CPUs, among its processes


@dataclass(frozen=True)
class Placement:
    nodes: int
    gpus_per_node: int  # 0 on CPUs
    trainers: dict[str, list[Slot]]  # by role, a slot a rank
    engines: list[list[Slot]]  # a slot for each tensor-parallel rank
    frozen: dict[str, list[Slot]] = field(default_factory=dict)  # the teacher's and the reference's ranks

    def gpus_on(self, node: int) -> int:
        if not self.gpus_per_node:
            return 0
        slots = itertools.chain(*self.trainers.values(), *self.engines, *self.frozen.values())
        return max((slot.index + 1 for slot in slots if slot.node == node), default=0)


def place(config: Config, gpus_per_node: int, *, train: bool = True) -> Placement:
    """Fills the nodes in order: actor, critic, engines, frozen models.

    Colocated engines share the actor's GPUs, and fill them unless `rollout.engines` says otherwise.
    """
    cluster, rollout = config.cluster, config.rollout
    launches = uses_engines(config) and not rollout.urls
    engines = (rollout.engines or 1) if launches else 0
    colocated = cluster.colocate and train
    own_gpus = 0 if colocated else engines * rollout.tp
    frozen = {role: model.layout for role, model in frozen_models(config).items()} if train else {}
    scoring = {role: _count_frozen_ranks(role, layout) for role, layout in frozen.items()}
    left = cluster.nodes * gpus_per_node - own_gpus - sum(scoring.values())
    ranks = _count_ranks(config, left, gpus_per_node > 0) if train else {}
    if launches and rollout.engines is None and cluster.colocate and gpus_per_node:
        # An evaluation has no actor, and leaves the engines all GPUs.
        engines = max(1, ranks.get("actor", cluster.nodes * gpus_per_node) // rollout.tp)
    counts = ranks | {"engines": own_gpus} | scoring
    per_node = gpus_per_node or math.ceil(sum(counts.values()) / cluster.nodes) or 1
    taken = 0

    def take(count: int, tp: int, key: str) -> list[Slot]:
        """Slots such that each `tp` of them share a node, or fill whole nodes."""
        nonlocal taken
        if gpus_per_node:
            if taken % per_node + count > per_node and (per_node % tp if tp < per_node else tp % per_node):
                raise InputError(f"{key}: {tp} does not fit evenly into nodes of {per_node} GPUs")
            if taken % per_node + count > per_node:
                taken += -taken % min(tp, per_node)
        taken += count
        return [Slot(*divmod(slot, per_node)) for slot in range(taken - count, taken)]

    for role, layout in ({role: config.trainer(role) for role in ranks} | frozen).items():
        if gpus_per_node and layout.tp > per_node:
            raise InputError(f"{role}.tp: {layout.tp} is more than the {per_node} GPUs of a node")
    trainers = {role: take(count, config.trainer(role).tp, f"{role}.tp") for role, count in ranks.items()}
    needed = taken
    if colocated:
        taken = 0
    engine_slots = [take(rollout.tp, rollout.tp, "rollout.tp") for _ in range(engines)]
    if colocated and taken > ranks["actor"]:
        raise InputError(
            f"rollout.engines: colocated, they need {taken} GPUs, and the actor has {ranks['actor']}"
        )
    taken = max(needed, taken)
    narrowest_first = sorted(frozen, key=lambda role: frozen[role].tp)  # which leaves fewer gaps
    frozen_slots = {role: take(scoring[role], frozen[role].tp, f"{role}.tp") for role in narrowest_first}
    if taken > cluster.nodes * per_node:
        roles = ", ".join(f"{role} {count}" for role, count in counts.items() if count)
        hint = "; cluster.colocate=true lets the engines share the actor's" if own_gpus and train else ""
        raise InputError(
            f"cluster.nodes x cluster.gpus_per_node is {cluster.nodes} x {per_node}, "
            f"but the layout needs {taken} GPUs ({roles}){hint}"
        )
    return Placement(cluster.nodes, gpus_per_node, trainers, engine_slots, frozen_slots)


def order_by_address(addresses: Sequence[str], gpus: Sequence[int]) -> list[int]:
    """For each node of a placement, which of the reserved hosts plays it.

    Host `i` has the address `addresses[i]` and holds `gpus[i]` GPUs, as many as node `i` needs. Hosts with
    neighbouring addresses mostly share a switch, and neighbouring ranks communicate most, so hosts that hold
    equally many GPUs are put in the order of their addresses.
    """
    hosts = sorted(range(len(addresses)), key=lambda host: _address_key(addresses[host]))
    by_gpus = {count: iter([host for host in hosts if gpus[host] == count]) for count in set(gpus)}
    return [next(by_gpus[count]) for count in gpus]


def _address_key(address: str) -> tuple[int, str]:
    try:
        return int(ipaddress.ip_address(address)), ""
    except ValueError:  # a host name; the shorter first, so that node9 comes before node10
        return len(address), address


def _count_ranks(config: Config, gpus: int, on_gpus: bool) -> dict[str, int]:
    trainers = trainer_configs(config)
    left = gpus - sum(t.dp * t.replica_size for t in trainers.values() if t.dp)
    elastic = sum(t.replica_size for t in trainers.values() if not t.dp)
    dp = max(1, left // elastic) if on_gpus and elastic else 1
    ranks = {role: (trainer.dp or dp) * trainer.replica_size for role, trainer in trainers.items()}
    for role, trainer in trainers.items():
        _check_experts(role, trainer, ranks[role])
    return ranks


def _count_frozen_ranks(role: str, layout: LayoutConfig) -> int:
    """Without a `dp`, the fewest that hold its experts."""
    fewest = math.lcm(layout.tp * layout.cp, layout.ep * layout.etp) * layout.pp
    ranks = layout.dp * layout.replica_size if layout.dp else fewest
    _check_experts(role, layout, ranks)
    return ranks


def _check_experts(role: str, layout: LayoutConfig, ranks: int) -> None:
    if (stage := ranks // layout.pp) % (layout.ep * layout.etp):
        raise InputError(
            f"{role}.ep x {role}.etp is {layout.ep * layout.etp}, which does not divide "
            f"the {stage} ranks of a pipeline stage (tp x cp x dp)"
        )
