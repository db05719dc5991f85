"""Simulated engines as the dispatcher sees them, each with a rollout worker that has the real router."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from megarl.batch import Batch
from megarl.engines.cache_load import LoadReport, Move, cache_ids
from megarl.engines.router import RoutedResponse, Router
from megarl.rollout.schedule.dispatcher import RolloutJob
from tools.simulation.engine import Cache, Engine, Response
from tools.simulation.speed import EngineSpeed

_POLL_SECONDS = 1  # how soon the controller learns that a group has finished


@dataclass(frozen=True)
class Hardware:
    engines: int
    speed: EngineSpeed
    cache_tokens: int  # of one DP rank
    dp_ranks: int = 1
    max_running: int = 4096  # on one DP rank

    def lower_bound(self, prompt_tokens: int, groups: Sequence[Sequence[int]]) -> float:
        """No schedule generates responses of these lengths in less time.

        It is the larger of two times: of the longest response on an engine of its own, and of all the work,
        spread evenly, with every cache full at every step and nothing prefilled twice.
        """
        speed = self.speed
        lengths = [length for group in groups for length in group]
        longest = max(lengths)
        alone = speed.prefill(prompt_tokens) + longest * speed.decode(1, prompt_tokens + (longest - 1) / 2)

        own_token_steps = sum(length * (length - 1) / 2 for length in lengths)
        held = own_token_steps + prompt_tokens * sum(max(group) for group in groups)
        read = own_token_steps + prompt_tokens * sum(lengths)
        capacity = self.cache_tokens * self.dp_ranks
        smallest_full_batch = capacity / (prompt_tokens + longest)
        work = (
            len(groups) * speed.prefill(prompt_tokens)
            + held / capacity * speed.weights(smallest_full_batch)
            + sum(lengths) * speed.per_response
            + read * speed.per_cached_token / self.dp_ranks
        )
        return max(alone, work / self.engines)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    cap: int
    lengths: Callable[[RolloutJob], list[int]]  # of a job's responses
    rewards: Callable[[RolloutJob], list[float]] = lambda job: [0.0] * job.samples


@dataclass
class _Group:
    job: RolloutJob
    router: Router
    responses: list[Response]
    version: int  # of the weights when it was submitted


class SimulatedEngines:
    """To let time pass, as while the actor trains, add to `now`."""

    def __init__(
        self, hardware: Hardware, workload: Workload, *, spreads: bool = True, moves: bool = True
    ) -> None:
        """Without `spreads` and `moves`, each group stays whole in the cache where it began."""
        self._workload = workload
        self._moves = moves
        ids = cache_ids([hardware.dp_ranks] * hardware.engines)
        self.caches = {cache: Cache(hardware.cache_tokens, hardware.max_running) for cache in ids}
        self.engines = [
            Engine(hardware.speed, [self.caches[cache] for cache in ids if cache.engine == engine])
            for engine in range(hardware.engines)
        ]
        self._routers = [Router(engine, ids, spreads=spreads) for engine in range(hardware.engines)]
        self.now = 0.0
        self.version = 0
        self.moved: list[Response] = []
        self.ended: list[Response] = []
        self._is_paused = False
        self._groups: dict[int, _Group] = {}  # by ticket
        self._routes: dict[Response, RoutedResponse] = {}  # of the responses that have not ended
        self._tickets_to_check: set[int] = set()

    def __len__(self) -> int:
        return len(self.engines)

    @property
    def retractions(self) -> int:
        return sum(engine.retractions for engine in self.engines)

    @property
    def busy_seconds(self) -> float:
        """The time in which an average engine has computed."""
        return sum(engine.busy_seconds for engine in self.engines) / len(self)

    def submit(self, by_engine: dict[int, dict[int, RolloutJob]]) -> None:
        self._catch_up()
        # The workers send their requests at the same time, so each engine gets them in the tickets' order.
        jobs = {ticket: (engine, job) for engine, jobs in by_engine.items() for ticket, job in jobs.items()}
        for ticket, (engine, job) in sorted(jobs.items()):
            self._start(ticket, job, self._routers[engine])

    def cancel(self, by_engine: dict[int, list[int]]) -> None:
        self._catch_up()
        for ticket in [ticket for tickets in by_engine.values() for ticket in tickets]:
            group = self._groups.pop(ticket)
            self._tickets_to_check.discard(ticket)
            for response in group.responses:
                if route := self._routes.pop(response, None):
                    self.caches[route.cache].remove(response)
                    group.router.close(route, None)

    def collect(self, seconds: float) -> dict[int, Batch]:
        deadline = self.now + seconds
        while not (finished := self._finished_groups()) and self.now < deadline:
            self.now = min(deadline, self.now + _POLL_SECONDS)
        return finished

    def report_loads(self) -> dict[int, LoadReport]:
        self._catch_up()
        reports = {}
        for engine, router in enumerate(self._routers):
            loads = [cache.load(name) for name, cache in self.caches.items() if name.engine == engine]
            reports[engine] = LoadReport(loads, router.count_movable() if self._moves else {})
        return reports

    def move(self, by_engine: dict[int, list[Move]]) -> None:
        responses = {route: response for response, route in self._routes.items()}
        for engine, moves in by_engine.items():
            for move in moves:
                for route in self._routers[engine].move(move):
                    _continue_in(responses[route], self.caches[move.source], self.caches[move.target])
                    self.moved.append(responses[route])

    def log_tail(self, engine: int) -> str:
        return ""

    def pause(self) -> None:
        """Aborts all requests and empties the caches, as a weight sync does."""
        self._catch_up()
        self._is_paused = True
        for cache in self.caches.values():
            for response in [*cache.running, *cache.waiting]:
                _continue_in(response, cache, cache)

    def resume(self, version: int) -> None:
        self._catch_up()
        self._is_paused = False
        self.version = version

    def _start(self, ticket: int, job: RolloutJob, router: Router) -> None:
        workload = self._workload
        responses = [
            Response(ticket, workload.prompt_tokens, length, workload.cap) for length in workload.lengths(job)
        ]
        self._groups[ticket] = _Group(job, router, responses, self.version)
        home = router.choose_home()
        for response in responses:
            self._routes[response] = router.open(home, workload.prompt_tokens, workload.cap)
            self.caches[self._routes[response].cache].waiting.append(response)

    def _catch_up(self) -> None:
        for engine in self.engines:
            if self._is_paused:
                engine.now = max(engine.now, self.now)
                continue
            for response in engine.run_until(self.now):
                self._groups[response.ticket].router.close(self._routes.pop(response), response.sampled)
                self._tickets_to_check.add(response.ticket)
                self.ended.append(response)

    def _finished_groups(self) -> dict[int, Batch]:
        self._catch_up()
        finished = {}
        for ticket in sorted(self._tickets_to_check):
            responses = self._groups[ticket].responses
            if any(response.sampled < response.length for response in responses):
                self._tickets_to_check.remove(ticket)
            elif max(response.end for response in responses) <= self.now:
                self._tickets_to_check.remove(ticket)
                finished[ticket] = self._as_batch(self._groups.pop(ticket))
        return finished

    def _as_batch(self, group: _Group) -> Batch:
        job = group.job
        return Batch(
            group=[job.group] * job.samples,
            prompt_ids=[[1]] * job.samples,
            response_ids=[torch.zeros(response.sampled, dtype=torch.int32) for response in group.responses],
            reward=self._workload.rewards(job),
            weight_version=[group.version] * job.samples,
            prompt_index=[job.prompt.index] * job.samples,
        )


def _continue_in(response: Response, source: Cache, target: Cache) -> None:
    source.remove(response)
    response.sampled_before_request = response.sampled
    target.waiting.append(response)
