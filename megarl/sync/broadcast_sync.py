"""The weight sync for engines on GPUs of their own: each pipeline stage broadcasts to all engines."""

import itertools
import logging
import time
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch.distributed as dist

from megarl.cluster.placement import Placement
from megarl.cluster.worker_group import WorkerGroup
from megarl.engines.delta_support import DELTA_LOADER
from megarl.engines.engine_group import EngineGroup
from megarl.engines.external_servers import INCOMPLETE_VERSION
from megarl.errors import RunError, WorkerLost
from megarl.sync.senders import CLOSE_KEY
from megarl.sync.sending_rank import SendingRank
from megarl.sync.weight_sync import WeightSync

log = logging.getLogger(__name__)

type SyncKind = Literal["full", "delta"]

_STORE_TIMEOUT = timedelta(seconds=30)
# A kind is judged by the faster of its last two syncs: the first pays for set-up, and any may be unlucky.
_TRIALS = 2
# The share of weights that a step changes moves with the learning rate, so the slower kind gets new trials.
_SYNCS_BETWEEN_TRIALS = 100


class SyncKindChooser:
    """Decides whether the next sync sends all weights or a delta.

    Under `rollout.sync=auto` it times both kinds and takes the faster. Otherwise it takes the kind named.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._seconds: dict[SyncKind, deque[float]] = {
            "full": deque(maxlen=_TRIALS),
            "delta": deque(maxlen=_TRIALS),
        }
        self._syncs = 0

    @property
    def next(self) -> SyncKind:
        if self.mode != "auto":
            return "delta" if self.mode == "delta" else "full"
        for kind, seconds in self._seconds.items():
            if len(seconds) < _TRIALS:
                return kind
        return min(self._seconds, key=lambda kind: min(self._seconds[kind]))

    def record(self, kind: SyncKind, seconds: float) -> None:
        self._seconds[kind].append(seconds)
        self._syncs += 1
        if self._syncs % _SYNCS_BETWEEN_TRIALS == 0:
            slower: SyncKind = "full" if self.next == "delta" else "delta"
            self._seconds[slower].clear()


@dataclass(frozen=True)
class _BroadcastGroup:
    """The process group of one sending rank and all ranks of all engines."""

    name: str
    store: dist.Store  # the sender's, through which it can be reached even while a broadcast blocks it


class BroadcastSync(WeightSync):
    def __init__(
        self, actor: WorkerGroup[SendingRank], engines: EngineGroup, placement: Placement, stages: int
    ) -> None:
        super().__init__(actor, engines, placement, stages)
        self._groups: dict[int, _BroadcastGroup] = {}  # by sending rank
        self._chooser = SyncKindChooser(engines.sync_mode)
        self._is_paused = False
        self._is_updating = False  # whether the engines may hold only a part of the new weights
        # Whether the actor has a snapshot of the weights that all engines hold. A delta is relative to it.
        self._has_snapshot = False
        self._last_delta_failed = False

    def connect(self) -> None:
        """Makes a process group for each stage. Its sender is rank 0, and the engines' ranks follow."""
        run_id = uuid.uuid4().hex[:8]  # the servers of `rollout.urls` outlive a run, and may keep its groups
        *rank_offsets, world_size = itertools.accumulate(self._engines.tp_sizes, initial=1)
        self._has_snapshot = False
        for rank in self._first_rank_of_each_stage():
            name = f"megarl-{run_id}-{rank}"
            address, port, backend = self._actor.call_one(rank, SendingRank.open_broadcast, name, world_size)
            self._groups[rank] = _BroadcastGroup(name, _connect_to_store(rank, address, port))
            group = {"master_address": address, "master_port": port, "group_name": name, "backend": backend}
            bodies = [group | {"world_size": world_size, "rank_offset": offset} for offset in rank_offsets]
            try:
                self._engines.post_each("init_weights_update_group", bodies, self._check_ranks)
            except WorkerLost as error:
                raise WorkerLost(
                    f"{error}. It was told to connect to the actor at {address}:{port}"
                ) from None

    def disconnect(self) -> None:
        requests: list[tuple[str, dict[str, Any]]] = []
        if self._is_updating:
            requests.append(("end_weight_update", {}))
            requests.append(("update_weight_version", {"new_version": INCOMPLETE_VERSION}))
        if self._is_paused:
            requests.append(("continue_generation", {}))
        urls = self._engines.urls
        for index in self._destroy_groups(range(len(urls)), requests):
            log.warning("the engine at %s does not answer; restart it before the next run", urls[index])

    def _update_engines(self, changed: bool) -> None:
        if not changed:
            return
        self._is_paused = True
        if self._engines.records_experts:
            # An aborted request returns the experts chosen so far. A retracted one would choose them anew.
            self._engines.post("pause_generation", mode="abort")
        # Retracted requests keep their tokens, and continue from them under the new weights.
        self._engines.post("pause_generation", mode="retract")
        self._engines.post("flush_cache")

        self._is_updating = True
        self._engines.post("begin_weight_update")
        wants_delta = self._has_snapshot and self._chooser.next == "delta"
        if not (wants_delta and self._try_delta_sync()):
            self._full_sync()
        self._engines.post("end_weight_update")
        self._is_updating = False

        self._engines.post("continue_generation")
        self._is_paused = False
        if self._chooser.next == "delta" and not self._has_snapshot:
            self._actor.call(SendingRank.snapshot_weights)
            self._has_snapshot = True

    def _full_sync(self) -> None:
        start = time.monotonic()
        self._has_snapshot = False
        self._send_all_weights(self._deliver_buckets)
        self._chooser.record("full", time.monotonic() - start)

    def _try_delta_sync(self) -> bool:
        """Returns whether the checksums show that the engines now hold the actor's weights."""
        start = time.monotonic()
        self._actor.call(SendingRank.begin_delta)
        results = self._send_buckets(SendingRank.send_delta, self._deliver_deltas, DELTA_LOADER)
        mismatched = [name for result in results for name in result.mismatched]
        if mismatched:
            self._report_failed_delta(mismatched)
        else:
            self._chooser.record("delta", time.monotonic() - start)
        self._last_delta_failed = bool(mismatched)
        return not mismatched

    def _report_failed_delta(self, mismatched: list[str]) -> None:
        problem = f"{len(mismatched)} tensor(s) of a delta failed their checksum, first {mismatched[0]}"
        if not self._last_delta_failed:
            log.warning("%s; all weights are sent instead", problem)
        elif self._chooser.mode == "delta":
            raise RunError(f"rollout.sync: twice in a row, {problem}; set rollout.sync=full")
        else:
            log.warning("twice in a row, %s; all weights are sent from now on", problem)
            self._chooser.mode = "full"

    def _deliver_buckets(self, messages: list[list[Any]], fields: dict[str, Any]) -> None:
        # In one order for all engines: each receives one broadcast at a time, and two orders would deadlock.
        for rank, group in self._groups.items():
            for manifest in messages[rank]:
                bodies = [manifest | fields | {"group_name": group.name}] * len(self._engines.urls)
                self._engines.post_each("update_weights_from_distributed", bodies, self._check_ranks)

    def _deliver_deltas(self, messages: list[list[Any]], fields: dict[str, Any]) -> None:
        for rank in self._groups:
            for request in messages[rank]:
                bodies = [
                    fields | {"serialized_named_tensors": [request] * tp} for tp in self._engines.tp_sizes
                ]
                self._engines.post_each("update_weights_from_tensor", bodies, self._check_ranks)

    def _restart_engines(self, dead: list[int]) -> None:
        self._engines.kill(dead)  # first, or the others would wait for a frozen member to leave the group
        survivors = [index for index in range(len(self._engines.urls)) if index not in dead]
        # SGLang can only destroy a group, not abort it, and NCCL may hang in that once a member has died.
        stuck = self._destroy_groups(survivors)
        for index in stuck:
            log.warning("engine-%d is stuck in the old weight-sync group, and is being replaced too", index)
        self._engines.replace([*dead, *stuck])
        self.connect()

    def _destroy_groups(
        self, engines: Iterable[int], requests_before: Sequence[tuple[str, dict[str, Any]]] = ()
    ) -> list[int]:
        """Has the senders and these engines leave the process groups. Returns the engines that got stuck."""
        self._abort_senders()
        destroy = [
            ("destroy_weights_update_group", {"group_name": group.name}) for group in self._groups.values()
        ]
        self._groups = {}
        return self._engines.post_best_effort(engines, [*requests_before, *destroy])

    def _abort_senders(self) -> None:
        for group in self._groups.values():
            with suppress(dist.DistError):  # that rank has died
                group.store.set(CLOSE_KEY, "")


def _connect_to_store(rank: int, address: str, port: int) -> dist.Store:
    try:
        return dist.TCPStore(address, port, timeout=_STORE_TIMEOUT)
    except dist.DistError:
        raise WorkerLost(f"actor rank {rank} cannot be reached at {address}:{port}") from None
