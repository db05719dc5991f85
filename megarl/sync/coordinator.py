"""The controller's part in a weight sync. Names and shapes pass through it; GPU weights never do."""

import itertools
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from megarl.cluster.placement import Placement
from megarl.cluster.workers import WorkerGroup
from megarl.engines.deltas import LOADER
from megarl.engines.fleet import Engines
from megarl.errors import RunError, WorkerLost
from megarl.sync.rank import SendingRank
from megarl.sync.senders import Receipt

log = logging.getLogger(__name__)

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
        self._mode = engines.sync_mode
        self._has_base = False  # whether all engines hold the weights that the actor remembers
        self._last_delta_failed = False
        self.bytes_sent = 0  # since the last push began, counted once for all engines

    def connect(self) -> None:
        engines, run = self._engines, uuid.uuid4().hex[:8]  # engines given by URL outlive a run
        offsets = list(itertools.accumulate(engines.sizes, initial=1))
        self._has_base = False
        for rank in self._first_rank_of_each_stage():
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
        self._version, self.bytes_sent = version, 0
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

    def _first_rank_of_each_stage(self) -> range:
        return range(0, len(self._actor), len(self._actor) // self._stages)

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
        if not (self._has_base and self._send_delta()):
            self._send_all()
        self._engines.post("end_weight_update")
        self._engines.post("continue_generation")
        self._paused = False

    def _send_all(self) -> None:
        remember = self._mode != "full"
        self._actor.call(SendingRank.begin_sync, remember=remember)
        self._send(SendingRank.send_bucket, self._deliver, "flattened_bucket")
        self._has_base = remember

    def _send_delta(self) -> bool:
        """Whether the engines now hold the actor's weights."""
        self._actor.call(SendingRank.begin_delta)
        receipts = self._send(SendingRank.send_delta, self._deliver_delta, LOADER)
        if mismatched := [name for receipt in receipts for name in receipt.mismatched]:
            problem = f"{len(mismatched)} tensor(s) of a delta failed their checksum, first {mismatched[0]}"
            if not self._last_delta_failed:
                log.warning("%s; all weights are sent instead", problem)
            elif self._mode == "delta":
                raise RunError(f"rollout.sync: twice in a row {problem}; set rollout.sync=full")
            else:
                log.warning("twice in a row %s; all weights are sent from now on", problem)
                self._mode = "full"
        self._last_delta_failed = bool(mismatched)
        return not mismatched

    def _send(
        self,
        gather: Callable[[SendingRank], list[Any]],
        deliver: Callable[[list[list[Any]], dict[str, Any]], None],
        load_format: str,
    ) -> list[Receipt]:
        """In each round all stages gather a bucket side by side, while the engines take the last round's."""
        options = {"load_format": load_format, "flush_cache": False, "weight_version": str(self._version)}
        gathering = self._actor.submit_all(gather)
        while any(messages := self._actor.wait(gathering)):
            gathering = self._actor.submit_all(gather)
            try:
                deliver(messages, options)
            except RunError:
                self._actor.check_alive()  # an engine also refuses a broadcast whose sender has died
                raise
        receipts = self._actor.call(SendingRank.finish_sync)
        self.bytes_sent += sum(receipts[rank].size for rank in self._first_rank_of_each_stage())
        return receipts

    def _deliver(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        # In one order for all engines: each receives one broadcast at a time, and two orders would deadlock.
        for rank, name in self._groups.items():
            for manifest in messages[rank]:
                self._engines.post("update_weights_from_distributed", **manifest, **options, group_name=name)

    def _deliver_delta(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        for rank in self._groups:
            for request in messages[rank]:
                bodies = [
                    options | {"serialized_named_tensors": [request] * tp} for tp in self._engines.sizes
                ]
                self._engines.post_each("update_weights_from_tensor", bodies)


class AdapterSync(WeightSync):
    """Engines that have read the frozen model from its files, and get LoRA's adapters alone."""

    def connect(self) -> None:
        """Adapters go through Ray's store, and need no process group."""

    def _push(self, changed: bool) -> None:
        if not changed:
            return
        self._actor.call(SendingRank.finish_step)
        storing = [
            self._actor.submit(r, SendingRank.store_adapters) for r in self._first_rank_of_each_stage()
        ]
        files, sizes = zip(*self._actor.wait(storing), strict=True)
        # SGLang unloads no adapter that a request still uses. Aborted ones go on from their tokens.
        self._engines.post("pause_generation", mode="abort")
        self._engines.post("pause_generation", mode="retract")
        self._engines.post("flush_cache")
        self._engines.load_adapter(files)
        self._engines.post("update_weight_version", new_version=str(self._version), abort_all_requests=False)
        self._engines.post("continue_generation")
        self.bytes_sent += sum(sizes)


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
        self._send_all()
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
