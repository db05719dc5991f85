"""A pool of grader processes."""

import asyncio
from typing import Any

from megarl.envs.grader import Grader
from megarl.envs.score import Score, failure

_ASYNC_JOBS_PER_PROCESS = 32


class Graders:
    def __init__(self, spec: str, workers: int, timeout: float) -> None:
        self._spec, self._timeout, self._workers = spec, timeout, workers
        self._graders = {place: Grader(spec, timeout) for place in range(workers)}
        self._free: asyncio.Queue[int] = asyncio.Queue()  # a place, once for each job that it can take
        self._add_slots(1)
        self._overlapping = False
        self._spare = asyncio.Lock()  # over one more process, at place `workers`, started on demand

    async def grade(
        self, data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any]
    ) -> Score:
        """A failure is in the score. Only a function that does not load raises."""
        arguments = (data_source, solution_str, ground_truth, extra_info)
        place = await self._free.get()
        try:
            score = await (await self._ready(place)).grade(arguments)
        finally:
            self._free.put_nowait(place)
        if score is None:
            # Each job of a dead process runs again alone, so that only the guilty one fails.
            async with self._spare:
                score = await (await self._ready(self._workers)).grade(arguments)
        return score or failure("the reward function's process died")

    async def close(self) -> None:
        await asyncio.gather(*(grader.close() for grader in self._graders.values()))

    async def _ready(self, place: int) -> Grader:
        grader = previous = self._graders.get(place)
        if grader is None or not grader.alive:
            grader = self._graders[place] = Grader(self._spec, self._timeout)
            if previous:
                await previous.close()
        await grader.started()
        if grader.is_async and not self._overlapping:
            self._overlapping = True
            self._add_slots(_ASYNC_JOBS_PER_PROCESS - 1)
        return grader

    def _add_slots(self, per_process: int) -> None:
        for place in [*range(self._workers)] * per_process:
            self._free.put_nowait(place)
