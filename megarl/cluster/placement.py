"""Gives every rank of every role a place: a node, and a GPU on it."""

import itertools
import math
from dataclasses import dataclass

from megarl.config import Config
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

    def gpus_on(self, node: int) -> int:
        if not self.gpus_per_node:
            return 0
        slots = itertools.chain(*self.trainers.values(), *self.engines)
        return max((slot.index + 1 for slot in slots if slot.node == node), default=0)


def place(config: Config, gpus_per_node: int, *, train: bool = True) -> Placement:
    """Fills the nodes in order: actor, critic, engines. Colocated engines lie over the actor."""
    cluster, rollout = config.cluster, config.rollout
    engines = 0 if rollout.from_file or rollout.urls else rollout.engines
    colocated = cluster.colocate and train
    own_gpus = 0 if colocated else engines * rollout.tp
    ranks = _count_ranks(config, cluster.nodes * gpus_per_node - own_gpus, gpus_per_node > 0) if train else {}
    per_node = gpus_per_node or math.ceil((sum(ranks.values()) + own_gpus) / cluster.nodes) or 1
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

    for role in ranks:
        if gpus_per_node and (tp := config.trainers[role].tp) > per_node:
            raise InputError(f"{role}.tp: {tp} is more than the {per_node} GPUs of a node")
    trainers = {role: take(count, config.trainers[role].tp, f"{role}.tp") for role, count in ranks.items()}
    needed = taken
    if colocated:
        taken = 0
    engine_slots = [take(rollout.tp, rollout.tp, "rollout.tp") for _ in range(engines)]
    if colocated and taken > ranks["actor"]:
        raise InputError(
            f"rollout.engines: colocated, they need {taken} GPUs, and the actor has {ranks['actor']}"
        )
    if max(needed, taken) > cluster.nodes * per_node:
        roles = ", ".join(
            f"{role} {count}" for role, count in (ranks | {"engines": own_gpus}).items() if count
        )
        hint = "; cluster.colocate=true lets the engines share the actor's" if own_gpus and train else ""
        raise InputError(
            f"cluster.nodes x cluster.gpus_per_node is {cluster.nodes} x {per_node}, "
            f"but the layout needs {max(needed, taken)} GPUs ({roles}){hint}"
        )
    return Placement(cluster.nodes, gpus_per_node, trainers, engine_slots)


def _count_ranks(config: Config, gpus: int, on_gpus: bool) -> dict[str, int]:
    trainers = config.trainers
    left = gpus - sum(t.dp * t.replica_size for t in trainers.values() if t.dp)
    elastic = sum(t.replica_size for t in trainers.values() if not t.dp)
    dp = max(1, left // elastic) if on_gpus and elastic else 1
    ranks = {role: (trainer.dp or dp) * trainer.replica_size for role, trainer in trainers.items()}
    for role, trainer in trainers.items():
        if (stage := ranks[role] // trainer.pp) % (trainer.ep * trainer.etp):
            raise InputError(
                f"{role}.ep x {role}.etp is {trainer.ep * trainer.etp}, which does not divide "
                f"the {stage} ranks of a pipeline stage (tp x cp x dp)"
            )
    return ranks
