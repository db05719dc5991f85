"""A pool of grader processes."""

import asyncio
import contextlib
import functools
from typing import Any

from megarl.rewards.grader import Grader
from megarl.rewards.request import Request
from megarl.rewards.score import Score, failure

_ASYNC_JOBS_PER_PROCESS = 32


class Graders:
    def __init__(
        self,
        spec: str,
        workers: int,
        timeout: float,
        kwargs: dict[str, Any] | None = None,
        max_jobs: int | None = None,
    ) -> None:
        """`max_jobs` bounds the gradings under way in all processes together."""
        self._workers = workers
        self._start = functools.partial(Grader, spec, kwargs or {}, timeout)
        self._graders = {place: self._start() for place in range(workers)}
        self._admission = asyncio.Semaphore(max_jobs) if max_jobs else contextlib.nullcontext()
        self._free: asyncio.Queue[int] = asyncio.Queue()  # a place, once for each job that it can take
        self._add_slots(1)
        self._overlapping = False
        self._spare = asyncio.Lock()  # over one more process, at place `workers`, started on demand

    async def grade(self, *fields: Any) -> Score:
        """Takes a `Request`'s fields. A failure is in the score: only a function that cannot load raises."""
        request = Request(*fields)
        async with self._admission:
            place = await self._free.get()
            try:
                score = await (await self._ready(place)).grade(request)
            finally:
                self._free.put_nowait(place)
            if score is None:
                # Each job of a dead process runs again alone, so that only the guilty one fails.
                async with self._spare:
                    score = await (await self._ready(self._workers)).grade(request)
        return score or failure("the reward function's process died")

    async def close(self) -> None:
        await asyncio.gather(*(grader.close() for grader in self._graders.values()))

    async def _ready(self, place: int) -> Grader:
        grader = previous = self._graders.get(place)
        if grader is None or not grader.alive:
            grader = self._graders[place] = self._start()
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
