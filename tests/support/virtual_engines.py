"""Engines on a virtual clock whose responses take scripted times, for tests of the dispatcher and buffer."""

import heapq
from collections.abc import Callable

from megarl.batch import Batch
from megarl.config import Config
from megarl.data import Position, Prompt, PromptCursor
from megarl.rollout.schedule.buffer import Buffer
from megarl.rollout.schedule.dispatcher import Dispatcher, RolloutJob


class VirtualEngines:
    """Each engine decodes up to `slots` responses at once, first come first served.

    `seconds` and `rewards` give the duration and the reward of each of a job's responses.
    A group carries the version of the weights that the engines had when it reached them.
    """

    def __init__(
        self,
        count: int,
        seconds: Callable[[RolloutJob], list[float]],
        rewards: Callable[[RolloutJob], list[float]] = lambda job: [0.0] * job.samples,
        slots: int = 256,
    ) -> None:
        self._seconds = seconds
        self._rewards = rewards
        self.now = 0.0
        self.version = 0
        self.running: dict[int, tuple[float, int, Batch]] = {}  # ticket: (end time, engine, group)
        self._slots = [[0.0] * slots for _ in range(count)]  # heaps of the times when slots are free

    def __len__(self) -> int:
        return len(self._slots)

    def submit(self, by_engine: dict[int, dict[int, RolloutJob]]) -> None:
        for engine, jobs in by_engine.items():
            for ticket, job in jobs.items():
                self.running[ticket] = self._reserve_slots(engine, job), engine, self._group(job)

    def cancel(self, by_engine: dict[int, list[int]]) -> None:
        for engine, tickets in by_engine.items():
            for ticket in tickets:
                assert self.running.pop(ticket)[1] == engine

    def collect(self, seconds: float) -> dict[int, Batch]:
        first = min((end for end, _, _ in self.running.values()), default=float("inf"))
        self.now = max(self.now, min(first, self.now + seconds))
        finished = [ticket for ticket, (end, _, _) in self.running.items() if end <= self.now]
        return {ticket: self.running.pop(ticket)[2] for ticket in finished}

    def log_tail(self, engine: int) -> str:
        return ""

    def report_loads(self):
        return {}

    def _reserve_slots(self, engine: int, job: RolloutJob) -> float:
        """Puts the job's responses into the engine's slots, and returns when the last one ends."""
        slots = self._slots[engine]
        end = self.now
        for seconds in self._seconds(job):
            finish = max(self.now, slots[0]) + seconds
            heapq.heapreplace(slots, finish)
            end = max(end, finish)
        return end

    def _group(self, job: RolloutJob) -> Batch:
        return Batch(
            group=[job.group] * job.samples,
            prompt_ids=[[1]] * job.samples,
            response_ids=[[2]] * job.samples,
            reward=self._rewards(job),
            weight_version=[self.version] * job.samples,
            prompt_index=[job.prompt.index] * job.samples,
        )


def buffer_on(engines: VirtualEngines, config: Config, start: Position, prompts: int, budget: int) -> Buffer:
    data = [Prompt([], "", index=index) for index in range(prompts)]
    dispatcher = Dispatcher(
        engines, lambda: None, timeout=1e9, max_in_flight=budget, clock=lambda: engines.now
    )
    return Buffer(config, {"": PromptCursor(data, config.run.seed, shuffle=True)}, dispatcher, {"": start})
