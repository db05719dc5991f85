"""The controller's part in a weight sync. Names and shapes pass through it; GPU weights never do."""

import itertools
import uuid
from contextlib import suppress
from typing import Any

from megarl.cluster.placement import Placement
from megarl.cluster.workers import WorkerGroup
from megarl.engines.fleet import Engines
from megarl.errors import RunError, WorkerLost
from megarl.sync.rank import SendingRank

_WEIGHTS, _CACHE = ["weights"], ["kv_cache", "cuda_graph"]


class WeightSync:
    """Engines on devices of their own: each pipeline stage broadcasts over its own process group."""

    def __init__(
        self, actor: WorkerGroup[SendingRank], engines: Engines, placement: Placement, stages: int
    ) -> None:
        self._actor, self._engines, self._placement, self._stages = actor, engines, placement, stages
        self._groups: dict[int, str] = {}  # by sending rank
        self._paused = False
        self._version = 0

    def connect(self) -> None:
        engines, run = self._engines, uuid.uuid4().hex[:8]  # engines given by URL outlive a run
        offsets = list(itertools.accumulate(engines.sizes, initial=1))
        for rank in range(0, len(self._actor), len(self._actor) // self._stages):
            name = f"megarl-{run}-{rank}"
            address, port, backend = self._actor.call_one(rank, SendingRank.open_broadcast, name, offsets[-1])
            group = {"master_address": address, "master_port": port, "group_name": name, "backend": backend}
            bodies = [group | {"world_size": offsets[-1], "rank_offset": offset} for offset in offsets[:-1]]
            try:
                engines.post_each("init_weights_update_group", bodies)
            except WorkerLost as error:
                raise WorkerLost(f"{error}. It was to reach the actor at {address}:{port}") from None
            self._groups[rank] = name

    def yield_to_trainer(self) -> None:
        """Called between generating and training."""

    def push(self, version: int, *, changed: bool = True) -> None:
        """Called between training and generating."""
        self._version = version
        if not self.heal():
            self._push(changed)

    def heal(self) -> bool:
        """Replaces dead and hung engines, if there are any, and gives them the current weights."""
        if lost := self._engines.lost():
            self._replace(lost)
            self._push(changed=True)
        return bool(lost)

    def disconnect(self) -> None:
        """Leaves engines that outlive the run fit for the next one."""
        if self._paused:
            for path in ("end_weight_update", "continue_generation"):
                with suppress(RunError):
                    self._engines.post(path)
        for name in self._groups.values():
            with suppress(RunError):
                self._engines.post("destroy_weights_update_group", group_name=name)

    def _replace(self, lost: list[int]) -> None:
        self._engines.replace(lost)
        self.connect()  # the old groups are left alone: closing one that has lost a member can hang

    def _push(self, changed: bool) -> None:
        if not changed:
            return
        self._paused = True
        if self._engines.record_experts:
            # An abort hands over the experts that were chosen so far, which a retraction would choose anew.
            self._engines.post("pause_generation", mode="abort")
        # Retracted requests keep their tokens, and go on from them under the new weights.
        self._engines.post("pause_generation", mode="retract")
        self._engines.post("flush_cache")
        self._engines.post("begin_weight_update")
        self._send()
        self._engines.post("end_weight_update")
        self._engines.post("continue_generation")
        self._paused = False

    def _send(self) -> None:
        """In each round all stages gather a bucket side by side, while the engines take the last round's."""
        version = str(self._version)
        options = {"load_format": "flattened_bucket", "flush_cache": False, "weight_version": version}
        self._actor.call(SendingRank.begin_sync)
        gathering = self._actor.submit_all(SendingRank.send_bucket)
        while any(messages := self._actor.wait(gathering)):
            gathering = self._actor.submit_all(SendingRank.send_bucket)
            self._deliver(messages, options)
        self._actor.call(SendingRank.finish_sync)

    def _deliver(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        # In one order for all engines: each receives one broadcast at a time, and two orders would deadlock.
        for rank, name in self._groups.items():
            for manifest in messages[rank]:
                self._engines.post("update_weights_from_distributed", **manifest, **options, group_name=name)


class ColocatedSync(WeightSync):
    """Engines on the actor's GPUs. Only the two sets of weights are ever in memory together."""

    @staticmethod
    def release(engines: Engines) -> None:
        """Frees the GPUs. The first time, before the actor is built."""
        engines.post("release_memory_occupation", tags=_WEIGHTS + _CACHE)

    def connect(self) -> None:
        taken = set(itertools.chain(*self._placement.engines))
        calls = [
            self._actor.submit(rank, SendingRank.open_handles, has_engine=slot in taken)
            for rank, slot in enumerate(self._placement.trainers["actor"])
        ]
        self._actor.wait(calls)

    def yield_to_trainer(self) -> None:
        self.release(self._engines)
        self._actor.call(SendingRank.wake)

    def _replace(self, lost: list[int]) -> None:
        # All of them, so that all are in one state; on empty GPUs, as they size their caches by what is free.
        self._actor.call(SendingRank.offload, weights=True)
        self._engines.replace(range(len(self._engines.urls)))
        self.yield_to_trainer()

    def _push(self, changed: bool) -> None:
        # Changed or not: the engines dropped their weights.
        self._actor.call(SendingRank.offload, weights=False)
        self._engines.post("resume_memory_occupation", tags=_WEIGHTS)
        self._engines.post("begin_weight_update")
        self._send()
        self._engines.post("end_weight_update")
        self._actor.call(SendingRank.offload, weights=True)
        self._engines.post("resume_memory_occupation", tags=_CACHE)

    def _deliver(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        handles = dict(zip(self._placement.trainers["actor"], messages, strict=True))
        for stage in range(len(handles[self._placement.engines[0][0]])):
            bodies = [
                options | {"serialized_named_tensors": [handles[slot][stage] for slot in slots]}
                for slots in self._placement.engines
            ]
            self._engines.post_each("update_weights_from_tensor", bodies)
