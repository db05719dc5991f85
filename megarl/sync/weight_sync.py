"""The controller's part in a weight sync. Names and shapes pass through it; GPU weights never do."""

import itertools
import logging
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megarl.cluster.placement import Placement
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.engines.concurrent_calls import rate_limited
from megarl.engines.delta_support import LOADER
from megarl.engines.engine_group import INCOMPLETE_VERSION, EngineGroup
from megarl.errors import RunError, WorkerLost
from megarl.sync.choice import SyncChoice
from megarl.sync.senders import CLOSE_KEY, Receipt
from megarl.sync.sending_rank import SendingRank

log = logging.getLogger(__name__)

_WEIGHTS, _CACHE = ["weights"], ["kv_cache", "cuda_graph"]
_STORE_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class _Group:
    """The process group of one sending rank and all engines."""

    name: str
    store: dist.Store  # the sender's, through which it can be reached while it is stuck


def _check_link(rank: int, error: str | None) -> None:
    if error:
        raise WorkerLost(f"the weights of actor rank {rank} did not reach the engines: {error}")


class WeightSync:
    """Engines on devices of their own: each pipeline stage broadcasts over its own process group."""

    def __init__(
        self, actor: WorkerGroup[SendingRank], engines: EngineGroup, placement: Placement, stages: int
    ) -> None:
        self._actor, self._engines, self._placement, self._stages = actor, engines, placement, stages
        self._groups: dict[int, _Group] = {}  # by sending rank
        self._rank_checks: dict[int, Call[str | None]] = {}  # by rank, those that it has not answered yet
        self._paused = False
        self._updating = False  # whether the engines may hold only a part of the new weights
        self._version = 0
        self._choice = SyncChoice(engines.sync_mode)
        self._has_base = False  # whether all engines hold the weights that the actor remembers
        self._last_delta_failed = False
        self.bytes_sent = 0  # since the last push began, counted once for all engines

    def connect(self) -> None:
        engines, run = self._engines, uuid.uuid4().hex[:8]  # engines given by URL outlive a run
        offsets = list(itertools.accumulate(engines.tp_sizes, initial=1))
        self._has_base = False
        for rank in self._first_rank_of_each_stage():
            name = f"megarl-{run}-{rank}"
            address, port, backend = self._actor.call_one(rank, SendingRank.open_broadcast, name, offsets[-1])
            self._groups[rank] = _Group(name, self._reach_store(rank, address, port))
            group = {"master_address": address, "master_port": port, "group_name": name, "backend": backend}
            bodies = [group | {"world_size": offsets[-1], "rank_offset": offset} for offset in offsets[:-1]]
            try:
                engines.post_each("init_weights_update_group", bodies, self._check_ranks)
            except WorkerLost as error:
                raise WorkerLost(f"{error}. It was to reach the actor at {address}:{port}") from None

    def release_engine_memory(self) -> None:
        """Called between generating and training."""

    def update_weights(self, version: int, *, changed: bool = True) -> None:
        """Called between training and generating."""
        self._version, self.bytes_sent = version, 0
        if not self.replace_dead_engines():
            self._push(changed)

    def replace_dead_engines(self) -> bool:
        """Replaces dead and hung engines, if there are any, and gives them the current weights."""
        if lost := self._engines.find_dead():
            self._replace(lost)
            self._push(changed=True)
        return bool(lost)

    def disconnect(self) -> None:
        """Leaves engines that outlive the run fit for the next one."""
        steps: list[tuple[str, dict[str, Any]]] = []
        if self._updating:
            steps.append(("end_weight_update", {}))
            steps.append(("update_weight_version", {"new_version": INCOMPLETE_VERSION}))
        if self._paused:
            steps.append(("continue_generation", {}))
        for index in self._close_groups(range(len(self._engines.urls)), steps):
            log.warning(
                "the engine at %s does not answer; restart it before the next run", self._engines.urls[index]
            )

    def _first_rank_of_each_stage(self) -> range:
        return range(0, len(self._actor), len(self._actor) // self._stages)

    def _reach_store(self, rank: int, address: str, port: int) -> dist.Store:
        try:
            return dist.TCPStore(address, port, timeout=_STORE_TIMEOUT)
        except dist.DistError:
            raise WorkerLost(f"actor rank {rank} cannot be reached at {address}:{port}") from None

    def _replace(self, lost: list[int]) -> None:
        self._engines.kill(lost)  # first, as the others would wait for a frozen member to leave too
        # SGLang can only destroy a group, not abort it, and NCCL may hang in that once a member has died.
        stuck = self._close_groups([index for index in range(len(self._engines.urls)) if index not in lost])
        for index in stuck:
            log.warning("engine-%d is stuck in the old weight-sync group, and is being replaced too", index)
        self._engines.replace([*lost, *stuck])
        self.connect()

    def _close_groups(
        self, engines: Iterable[int], first: Sequence[tuple[str, dict[str, Any]]] = ()
    ) -> list[int]:
        """Frees their communicators, after the requests `first`. Returns the engines that got stuck."""
        self._stop_senders()
        destroy = [
            ("destroy_weights_update_group", {"group_name": group.name}) for group in self._groups.values()
        ]
        self._groups = {}
        return self._engines.clean_up(engines, [*first, *destroy])

    def _stop_senders(self) -> None:
        """Makes them abort their groups, even in the middle of a broadcast. Does not wait."""
        for group in self._groups.values():
            with suppress(dist.DistError):  # that rank has died
                group.store.set(CLOSE_KEY, "")

    def _check_ranks(self) -> None:
        """Raises if a rank has died or its broadcast has failed. Does not wait for one that is busy."""
        for rank in range(len(self._actor)):
            if rank not in self._rank_checks:
                self._rank_checks[rank] = self._actor.submit(rank, SendingRank.check_sender)
        answered = self._actor.ready(list(self._rank_checks.values()), 0)
        errors = self._actor.wait([self._rank_checks.pop(call.rank) for call in answered])
        for call, error in zip(answered, errors, strict=True):
            _check_link(call.rank, error)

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
        self._updating = True
        self._engines.post("begin_weight_update")
        if not (self._has_base and self._choice.next == "delta" and self._send_delta()):
            self._send_all()
        self._engines.post("end_weight_update")
        self._updating = False
        self._engines.post("continue_generation")
        self._paused = False
        if self._choice.next == "delta" and not self._has_base:
            self._actor.call(SendingRank.remember_weights)
            self._has_base = True

    def _send_all(self) -> None:
        start, self._has_base = time.monotonic(), False
        self._actor.call(SendingRank.begin_sync)
        self._send(SendingRank.send_bucket, self._deliver, "flattened_bucket")
        self._choice.record("full", time.monotonic() - start)

    def _send_delta(self) -> bool:
        """Whether the engines now hold the actor's weights."""
        start = time.monotonic()
        self._actor.call(SendingRank.begin_delta)
        receipts = self._send(SendingRank.send_delta, self._deliver_delta, LOADER)
        if mismatched := [name for receipt in receipts for name in receipt.mismatched]:
            problem = f"{len(mismatched)} tensor(s) of a delta failed their checksum, first {mismatched[0]}"
            if not self._last_delta_failed:
                log.warning("%s; all weights are sent instead", problem)
            elif self._choice.mode == "delta":
                raise RunError(f"rollout.sync: twice in a row {problem}; set rollout.sync=full")
            else:
                log.warning("twice in a row %s; all weights are sent from now on", problem)
                self._choice.mode = "full"
        else:
            self._choice.record("delta", time.monotonic() - start)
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
        try:
            gathering = self._actor.submit_all(gather)
            while any(messages := self._wait_for_ranks(gathering)):
                gathering = self._actor.submit_all(gather)
                deliver(messages, options)
            receipts = self._wait_for_ranks(self._actor.submit_all(SendingRank.finish_sync))
            for rank, receipt in enumerate(receipts):
                _check_link(rank, receipt.broken_link)
        except BaseException as error:
            self._stop_senders()  # which leaves the ranks free to save a checkpoint
            if isinstance(error, RunError):  # it may be only the effect of a death
                self._actor.check_alive()
                self._engines.check_alive()
            raise
        self.bytes_sent += sum(receipts[rank].size for rank in self._first_rank_of_each_stage())
        return receipts

    def _wait_for_ranks[R](self, calls: list[Call[R]]) -> list[R]:
        """A sender may itself be waiting for an engine that has died."""
        return self._actor.wait(calls, rate_limited(self._engines.check_responsive))

    def _deliver(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        # In one order for all engines: each receives one broadcast at a time, and two orders would deadlock.
        for rank, group in self._groups.items():
            for manifest in messages[rank]:
                bodies = [manifest | options | {"group_name": group.name}] * len(self._engines.urls)
                self._engines.post_each("update_weights_from_distributed", bodies, self._check_ranks)

    def _deliver_delta(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        for rank in self._groups:
            for request in messages[rank]:
                bodies = [
                    options | {"serialized_named_tensors": [request] * tp} for tp in self._engines.tp_sizes
                ]
                self._engines.post_each("update_weights_from_tensor", bodies, self._check_ranks)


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
    def release(engines: EngineGroup) -> None:
        """Frees the GPUs. The first time, before the actor is built."""
        # SGLang's scheduler dies if a request is still running, even one that its client has abandoned.
        # Clients that are still there keep their tokens, and go on from them after the next sync.
        engines.abort_and_pause()
        engines.post("release_memory_occupation", tags=_WEIGHTS + _CACHE)

    def connect(self) -> None:
        taken = set(itertools.chain(*self._placement.engines))
        calls = [
            self._actor.submit(rank, SendingRank.open_handles, has_engine=slot in taken)
            for rank, slot in enumerate(self._placement.trainers["actor"])
        ]
        self._actor.wait(calls)

    def release_engine_memory(self) -> None:
        self.release(self._engines)
        self._actor.call(SendingRank.wake)

    def _replace(self, lost: list[int]) -> None:
        # All of them, so that all are in one state; on empty GPUs, as they size their caches by what is free.
        self._actor.call(SendingRank.offload, weights=True)
        self._engines.replace(range(len(self._engines.urls)))
        self.release_engine_memory()

    def _push(self, changed: bool) -> None:
        # Changed or not: the engines dropped their weights.
        self._actor.call(SendingRank.offload, weights=False)
        self._engines.post("resume_memory_occupation", tags=_WEIGHTS)
        self._engines.post("begin_weight_update")
        self._send_all()
        self._engines.post("end_weight_update")
        self._actor.call(SendingRank.offload, weights=True)
        self._engines.post("resume_memory_occupation", tags=_CACHE)
        self._engines.post("continue_generation")

    def _deliver(self, messages: list[list[Any]], options: dict[str, Any]) -> None:
        handles = dict(zip(self._placement.trainers["actor"], messages, strict=True))
        for stage in range(len(handles[self._placement.engines[0][0]])):
            bodies = [
                options | {"serialized_named_tensors": [handles[slot][stage] for slot in slots]}
                for slots in self._placement.engines
            ]
            self._engines.post_each("update_weights_from_tensor", bodies, self._check_ranks)
