"""What the controller does in every mode of the weight sync. The package's docstring describes the modes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from megarl.cluster.placement import Placement
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.engines.concurrent_calls import rate_limited
from megarl.engines.engine_group import EngineGroup
from megarl.errors import RunError, WorkerLost
from megarl.sync.senders import SendResult
from megarl.sync.sending_rank import SendingRank

# Posts one round's messages, which are listed by actor rank, to the engines. The dict has the request's
# other fields.
type Deliver = Callable[[list[list[Any]], dict[str, Any]], None]


class WeightSync(ABC):
    def __init__(
        self, actor: WorkerGroup[SendingRank], engines: EngineGroup, placement: Placement, stages: int
    ) -> None:
        self._actor = actor
        self._engines = engines
        self._placement = placement
        self._stages = stages  # of the actor's pipeline
        self._pending_checks: dict[int, Call[str | None]] = {}  # by actor rank
        self._version = 0
        self.bytes_sent = 0  # since `update_weights` was last called, counted once for all engines

    def connect(self) -> None:  # noqa: B027
        """Links the actor's ranks with the engines, if this mode needs that."""

    def disconnect(self) -> None:  # noqa: B027
        """Leaves the servers of `rollout.urls`, which outlive the run, ready for the next one."""

    def release_engine_memory(self) -> None:  # noqa: B027
        """Hands shared GPUs over to the actor. It is called between generating and training."""

    def update_weights(self, version: int, *, changed: bool = True) -> None:
        """Gives the engines the actor's weights, and lets them generate again.

        With `changed=False`, the weights are sent only if an engine no longer holds them.
        """
        self._version = version
        self.bytes_sent = 0
        if not self.replace_dead_engines():
            self._update_engines(changed)

    def replace_dead_engines(self) -> bool:
        """Restarts dead and hung engines and syncs the current weights. Returns whether there were any."""
        dead = self._engines.find_dead()
        if dead:
            self._restart_engines(dead)
            self._update_engines(changed=True)
        return bool(dead)

    @abstractmethod
    def _update_engines(self, changed: bool) -> None:
        """Gets the weights into the engines, and lets them continue generating."""

    @abstractmethod
    def _restart_engines(self, dead: list[int]) -> None:
        """Launches new engines in the place of these, ready for `_update_engines`."""

    def _first_rank_of_each_stage(self) -> range:
        return range(0, len(self._actor), len(self._actor) // self._stages)

    def _send_all_weights(self, deliver: Deliver) -> None:
        self._actor.call(SendingRank.begin_full_sync)
        self._send_buckets(SendingRank.send_bucket, deliver, "flattened_bucket")

    def _send_buckets(
        self, send_next: Callable[[SendingRank], list[Any]], deliver: Deliver, load_format: str
    ) -> list[SendResult]:
        """Sends buckets in rounds until no rank has any left, and returns each rank's result.

        In each round every pipeline stage gathers one bucket, while the engines load those of the last round.
        """
        fields = {"load_format": load_format, "flush_cache": False, "weight_version": str(self._version)}
        try:
            gathering = self._actor.submit_all(send_next)
            while any(messages := self._wait_for_ranks(gathering)):
                gathering = self._actor.submit_all(send_next)
                deliver(messages, fields)
            results = self._wait_for_ranks(self._actor.submit_all(SendingRank.finish_sync))
            for rank, result in enumerate(results):
                _check_broadcast(rank, result.broadcast_error)
        except BaseException as error:
            self._abort_senders()  # which leaves the ranks free to save a checkpoint
            if isinstance(error, RunError):  # if a process has died, that is the cause to report
                self._actor.check_alive()
                self._engines.check_alive()
            raise
        self.bytes_sent += sum(results[rank].bytes_sent for rank in self._first_rank_of_each_stage())
        return results

    def _abort_senders(self) -> None:  # noqa: B027
        """Interrupts the ranks' transfers, if they can block in this mode. Does not wait."""

    def _wait_for_ranks[R](self, calls: list[Call[R]]) -> list[R]:
        # The engines are checked too, because a rank may be waiting for one that has died.
        return self._actor.wait(calls, rate_limited(self._engines.check_responsive))

    def _check_ranks(self) -> None:
        """Raises if an actor rank has died or its broadcast has failed. Does not wait for a busy rank."""
        for rank in range(len(self._actor)):
            if rank not in self._pending_checks:
                self._pending_checks[rank] = self._actor.submit(rank, SendingRank.check_sender)
        answered = self._actor.ready(list(self._pending_checks.values()), 0)
        errors = self._actor.wait([self._pending_checks.pop(call.rank) for call in answered])
        for call, error in zip(answered, errors, strict=True):
            _check_broadcast(call.rank, error)


def _check_broadcast(rank: int, error: str | None) -> None:
    if error:
        raise WorkerLost(f"the weights of actor rank {rank} did not reach the engines: {error}")
