"""The dispatcher hands groups to the rollout workers, collects them, and keeps the engines evenly loaded.

Each engine has one rollout worker. A worker may spread its responses over all engines: see
`engines/router.py`. `balancing.py` then corrects what imbalance remains.
"""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from megarl.batch import Batch
from megarl.data import Prompt
from megarl.engines.cache_load import LoadReport, Move
from megarl.engines.generation_client import SamplingParams
from megarl.errors import WorkerLost
from megarl.rollout.schedule.balancing import plan_moves

HEALTH_CHECK_SECONDS = 15  # how long to wait for rollouts between two checks of the engines
_BALANCE_SECONDS = 1  # between two readings of the engines' loads
_MAX_IN_FLIGHT = 4096  # samples of one worker; more than an engine decodes at once, so that none runs dry


@dataclass(frozen=True)
class RolloutJob:
    """A request to sample one group: several samples of the same prompt."""

    group: int  # the group's id
    prompt: Prompt
    samples: int  # how many
    sampling: SamplingParams
    is_validation: bool = False
    step: int = 0  # the step that is expected to train on it, or that the validation follows


class EnginePool(Protocol):
    """What the dispatcher needs from the engines and their rollout workers.

    An engine is named by its rank, and a job by the number of its ticket.
    """

    def __len__(self) -> int: ...

    def submit(self, by_engine: dict[int, dict[int, RolloutJob]]) -> None: ...

    def cancel(self, by_engine: dict[int, list[int]]) -> None: ...

    def collect(self, seconds: float) -> dict[int, Batch]:
        """Returns the finished groups by ticket number, after waiting up to `seconds` for the first."""

    def report_loads(self) -> dict[int, LoadReport]: ...

    def move(self, by_engine: dict[int, list[Move]]) -> None: ...

    def log_tail(self, engine: int) -> str: ...


@dataclass(eq=False)
class Ticket:
    """The handle of a submitted job, like a future. The dispatcher fills in `engine` and `group`."""

    number: int
    job: RolloutJob
    engine: int | None = None  # set when the job leaves the queue
    group: Batch | None = None  # set when the job has finished


class Dispatcher:
    """A whole group goes to one rollout worker: the one that has the fewest samples in flight."""

    def __init__(
        self,
        engines: EnginePool,
        check_engines: Callable[[], object],
        timeout: float,
        *,
        max_in_flight: int = _MAX_IN_FLIGHT,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`check_engines` replaces dead engines. `timeout` bounds the wait for any one group to finish."""
        self._engines = engines
        self._check_engines = check_engines
        self._timeout = timeout
        self._max_in_flight = max_in_flight
        self._clock = clock
        self._ticket_numbers = itertools.count()
        self._queue: deque[Ticket] = deque()
        self._running: dict[int, Ticket] = {}
        self._loads = [0] * len(engines)  # the samples in flight on each engine
        self._seconds_since_check = 0.0
        self._last_balanced = clock()

    def submit(self, jobs: Sequence[RolloutJob]) -> list[Ticket]:
        tickets = [Ticket(next(self._ticket_numbers), job) for job in jobs]
        self._queue += tickets
        self._assign()
        return tickets

    def cancel(self, tickets: Sequence[Ticket]) -> None:
        unwanted = set(tickets)
        self._queue = deque(ticket for ticket in self._queue if ticket not in unwanted)
        by_engine = defaultdict(list)
        for ticket in tickets:
            if ticket.number in self._running:
                by_engine[self._release(ticket)].append(ticket.number)
        if by_engine:
            self._engines.cancel(by_engine)
            self._assign()

    def poll(self, seconds: float = 0.0) -> bool:
        """Fills in the tickets of finished jobs, and returns whether there were any."""
        groups = self._engines.collect(seconds)
        # A job that was cancelled may have finished all the same. Its group is discarded.
        finished = [self._running[number] for number in groups if number in self._running]
        for ticket in finished:
            ticket.group = groups[ticket.number]
            self._release(ticket)
        self._assign()
        self._balance()
        return bool(finished)

    def wait(self) -> None:
        """Blocks until a job finishes. While waiting, it checks the engines and replaces dead ones."""
        waited = 0.0
        while True:
            start = self._clock()
            finished = self.poll(_BALANCE_SECONDS)
            seconds = self._clock() - start
            waited += seconds
            if not finished and waited > self._timeout:
                engine = next(engine for engine, load in enumerate(self._loads) if load)
                raise WorkerLost(
                    f"rollout rank {engine} took over cluster.timeout, {self._timeout:g} s. "
                    + self._engines.log_tail(engine)
                )
            self._seconds_since_check += seconds
            if self._seconds_since_check >= HEALTH_CHECK_SECONDS:
                self._seconds_since_check = 0.0
                self._check_engines()
            if finished:
                return

    def _assign(self) -> None:
        """Sends queued jobs to the engines while they fit. An idle engine takes a job of any size."""
        by_engine: dict[int, dict[int, RolloutJob]] = defaultdict(dict)
        while self._queue:
            load = min(self._loads)
            if load and load + self._queue[0].job.samples > self._max_in_flight:
                break
            ticket = self._queue.popleft()
            ticket.engine = self._loads.index(load)
            self._loads[ticket.engine] += ticket.job.samples
            self._running[ticket.number] = ticket
            by_engine[ticket.engine][ticket.number] = ticket.job
        if by_engine:
            self._engines.submit(by_engine)

    def _balance(self) -> None:
        if not self._running or self._clock() - self._last_balanced < _BALANCE_SECONDS:
            return
        if moves := plan_moves(self._engines.report_loads()):
            self._engines.move(moves)
        self._last_balanced = self._clock()

    def _release(self, ticket: Ticket) -> int:
        """Takes the job off its engine's load, and returns that engine."""
        assert ticket.engine is not None
        del self._running[ticket.number]
        self._loads[ticket.engine] -= ticket.job.samples
        return ticket.engine
