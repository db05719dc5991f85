"""Decides on which node and GPU each rank of each role runs."""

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
    """The place of one rank."""

    node: int
    index: int  # among the node's GPUs that the run holds; on CPUs, among its processes


@dataclass(frozen=True)
class Placement:
    nodes: int
    gpus_per_node: int  # 0 on CPUs
    trainers: dict[str, list[Slot]]  # by role, a slot for each rank
    engines: list[list[Slot]]  # for each engine, a slot for each of its ranks
    frozen: dict[str, list[Slot]] = field(default_factory=dict)  # the teacher's and the reference's ranks

    def gpus_on(self, node: int) -> int:
        """Returns how many GPUs the run must reserve on this node."""
        if not self.gpus_per_node:
            return 0
        slots = itertools.chain(*self.trainers.values(), *self.engines, *self.frozen.values())
        return max((slot.index + 1 for slot in slots if slot.node == node), default=0)


class _SlotAllocator:
    """Hands out slots in order, node after node."""

    def __init__(self, per_node: int, *, on_gpus: bool) -> None:
        self._per_node = per_node
        self._on_gpus = on_gpus
        self.used = 0  # including the slots that were skipped

    def take(self, count: int, tp: int, key: str) -> list[Slot]:
        """Returns `count` slots, in which each tensor-parallel group shares a node or fills whole nodes."""
        per_node = self._per_node
        crosses_nodes = self.used % per_node + count > per_node
        if self._on_gpus and crosses_nodes:
            if max(tp, per_node) % min(tp, per_node):
                raise InputError(
                    f"{key}: {tp} does not fit evenly into nodes of {per_node} GPUs; "
                    f"choose a size that divides {per_node}"
                )
            self.used += -self.used % min(tp, per_node)  # so that no group straddles two nodes
        first = self.used
        self.used += count
        return [Slot(*divmod(slot, per_node)) for slot in range(first, self.used)]


def place(config: Config, gpus_per_node: int, *, train: bool = True) -> Placement:
    """Fills the nodes in order: actor, critic, engines, frozen models. An evaluation has only engines.

    Colocated engines share the actor's GPUs, and fill them unless `rollout.engines` says otherwise.
    """
    cluster, rollout = config.cluster, config.rollout
    on_gpus = gpus_per_node > 0
    all_gpus = cluster.nodes * gpus_per_node
    colocated = cluster.colocate and train
    launches_engines = uses_engines(config) and not rollout.urls

    # Count each role's ranks. A trainer without a `dp` gets the GPUs that the other roles leave.
    engines = (rollout.engines or 1) if launches_engines else 0
    engine_gpus = 0 if colocated else engines * rollout.tp  # those that they do not share
    frozen = {role: model.layout for role, model in frozen_models(config).items()} if train else {}
    frozen_ranks = {role: _count_frozen_ranks(role, layout) for role, layout in frozen.items()}
    trainer_gpus = all_gpus - engine_gpus - sum(frozen_ranks.values())
    trainer_ranks = _count_trainer_ranks(config, trainer_gpus, on_gpus) if train else {}
    if launches_engines and rollout.engines is None and cluster.colocate and on_gpus:
        # An evaluation has no actor, and leaves the engines all GPUs.
        engines = max(1, trainer_ranks.get("actor", all_gpus) // rollout.tp)
    counts = trainer_ranks | {"engines": engine_gpus} | frozen_ranks
    per_node = gpus_per_node or math.ceil(sum(counts.values()) / cluster.nodes) or 1
    for role, layout in ({role: config.trainer(role) for role in trainer_ranks} | frozen).items():
        if on_gpus and layout.tp > per_node:
            raise InputError(
                f"{role}.tp: {layout.tp} is more than the {per_node} GPUs of a node; "
                f"lower it, and use {role}.pp to spread the model over nodes"
            )

    slots = _SlotAllocator(per_node, on_gpus=on_gpus)
    trainer_slots = {
        role: slots.take(count, config.trainer(role).tp, f"{role}.tp")
        for role, count in trainer_ranks.items()
    }
    # Colocated engines start again at the first slot, which is the actor's.
    for_engines = _SlotAllocator(per_node, on_gpus=on_gpus) if colocated else slots
    engine_slots = [for_engines.take(rollout.tp, rollout.tp, "rollout.tp") for _ in range(engines)]
    if colocated and for_engines.used > trainer_ranks["actor"]:
        raise InputError(
            f"rollout.engines: the colocated engines need {for_engines.used} GPUs, and the actor has "
            f"{trainer_ranks['actor']}; lower rollout.engines or rollout.tp"
        )
    narrowest_first = sorted(frozen, key=lambda role: frozen[role].tp)  # which leaves fewer gaps
    frozen_slots = {
        role: slots.take(frozen_ranks[role], frozen[role].tp, f"{role}.tp") for role in narrowest_first
    }
    if slots.used > cluster.nodes * per_node:
        roles = ", ".join(f"{role} {count}" for role, count in counts.items() if count)
        hint = "; cluster.colocate=true lets the engines share the actor's" if engine_gpus and train else ""
        raise InputError(
            f"cluster.nodes x cluster.gpus_per_node is {cluster.nodes} x {per_node}, "
            f"but the layout needs {slots.used} GPUs ({roles}){hint}"
        )
    return Placement(cluster.nodes, gpus_per_node, trainer_slots, engine_slots, frozen_slots)


def order_by_address(addresses: Sequence[str], gpus: Sequence[int]) -> list[int]:
    """Returns, for each node of a placement, the index of the reserved host that it runs on.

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


def _count_trainer_ranks(config: Config, gpus: int, on_gpus: bool) -> dict[str, int]:
    """Returns each trainer's number of ranks. Those without a `dp` all get the largest one that fits."""
    trainers = trainer_configs(config)
    free_gpus = gpus - sum(trainer.dp * trainer.replica_size for trainer in trainers.values() if trainer.dp)
    gpus_per_replica = sum(trainer.replica_size for trainer in trainers.values() if not trainer.dp)
    dp = max(1, free_gpus // gpus_per_replica) if on_gpus and gpus_per_replica else 1
    ranks = {role: (trainer.dp or dp) * trainer.replica_size for role, trainer in trainers.items()}
    for role, trainer in trainers.items():
        _check_experts(role, trainer, ranks[role])
    return ranks


def _count_frozen_ranks(role: str, layout: LayoutConfig) -> int:
    """Returns a frozen model's number of ranks. Without a `dp`, that is the fewest that its layout allows."""
    fewest = math.lcm(layout.tp * layout.cp, layout.ep * layout.etp) * layout.pp
    ranks = layout.dp * layout.replica_size if layout.dp else fewest
    _check_experts(role, layout, ranks)
    return ranks


def _check_experts(role: str, layout: LayoutConfig, ranks: int) -> None:
    stage = ranks // layout.pp
    if stage % (layout.ep * layout.etp):
        raise InputError(
            f"{role}.ep x {role}.etp is {layout.ep * layout.etp}, which does not divide "
            f"the {stage} ranks of a pipeline stage (tp x cp x dp)"
        )
