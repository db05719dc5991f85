"""Gives each group to the engine that has the least to do, and notes what comes back."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from megarl.batch import Batch
from megarl.data import Prompt
from megarl.engines.client import Sampling
from megarl.errors import WorkerLost

HEALTH_CHECK_SECONDS = 15  # of waiting for rollouts between two checks of the engines
_BUDGET = 4096  # responses in flight on one engine; more than it decodes at once


@dataclass(frozen=True)
class RolloutJob:
    """One group to sample."""

    group: int
    prompt: Prompt
    samples: int
    sampling: Sampling
    is_validation: bool = False


class Samplers(Protocol):
    """The engines, each with its rollout worker. Tickets go by their numbers."""

    def __len__(self) -> int: ...

    def submit(self, by_engine: dict[int, dict[int, RolloutJob]]) -> None: ...

    def cancel(self, by_engine: dict[int, list[int]]) -> None: ...

    def collect(self, seconds: float) -> dict[int, Batch]:
        """The groups that have finished. It may wait up to so long for one."""

    def log_tail(self, engine: int) -> str: ...


@dataclass(eq=False)
class Ticket:
    number: int
    job: RolloutJob
    engine: int | None = None  # once it has left the queue
    group: Batch | None = None  # once it has finished


class Dispatcher:
    """A group goes to one engine, whole, so that its samples and their turns share the prefix cache."""

    def __init__(
        self,
        samplers: Samplers,
        heal: Callable[[], object],
        timeout: float,
        *,
        budget: int = _BUDGET,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._samplers, self._heal, self._clock = samplers, heal, clock
        self._timeout, self._budget = timeout, budget
        self._numbers = itertools.count()
        self._queue: deque[Ticket] = deque()
        self._running: dict[int, Ticket] = {}
        self._loads = [0] * len(samplers)  # responses in flight
        self._unchecked_seconds = 0.0

    def submit(self, jobs: Sequence[RolloutJob]) -> list[Ticket]:
        tickets = [Ticket(next(self._numbers), job) for job in jobs]
        self._queue += tickets
        self._deal()
        return tickets

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        unwanted = set(tickets)
        self._queue = deque(ticket for ticket in self._queue if ticket not in unwanted)
        by_engine = defaultdict(list)
        for ticket in tickets:
            if ticket.number in self._running:
                by_engine[self._release(ticket)].append(ticket.number)
        if by_engine:
            self._samplers.cancel(by_engine)
            self._deal()

    def poll(self, seconds: float = 0.0) -> bool:
        """Fills in the tickets that have finished, and says whether there were any."""
        groups = self._samplers.collect(seconds)
        finished = [self._running[number] for number in groups if number in self._running]  # not cancelled
        for ticket in finished:
            ticket.group = groups[ticket.number]
            self._release(ticket)
        self._deal()
        return bool(finished)

    def wait(self) -> None:
        """Returns when another ticket has finished. Meanwhile it has lost engines replaced."""
        waited = 0.0
        while True:
            start = self._clock()
            finished = self.poll(HEALTH_CHECK_SECONDS)
            seconds = self._clock() - start
            waited += seconds
            if not finished and waited > self._timeout:
                engine = next(engine for engine, load in enumerate(self._loads) if load)
                raise WorkerLost(
                    f"rollout rank {engine} took over cluster.timeout, {self._timeout:g} s. "
                    + self._samplers.log_tail(engine)
                )
            self._unchecked_seconds += seconds
            if self._unchecked_seconds >= HEALTH_CHECK_SECONDS:
                self._unchecked_seconds = 0.0
                self._heal()
            if finished:
                return

    def _deal(self) -> None:
        by_engine: dict[int, dict[int, RolloutJob]] = defaultdict(dict)
        while self._queue:
            load = min(self._loads)
            if load and load + self._queue[0].job.samples > self._budget:
                break
            ticket = self._queue.popleft()
            ticket.engine = self._loads.index(load)
            self._loads[ticket.engine] += ticket.job.samples
            self._running[ticket.number] = ticket
            by_engine[ticket.engine][ticket.number] = ticket.job
        if by_engine:
            self._samplers.submit(by_engine)

    def _release(self, ticket: Ticket) -> int:
        """Returns the engine that had it."""
        assert ticket.engine is not None
        del self._running[ticket.number]
        self._loads[ticket.engine] -= ticket.job.samples
        return ticket.engine
