"""Grades samples in sandbox processes, so that a function that hangs or crashes fails only its own job.

A job is one call of the function: for one sample, or for a whole group if it is in verl's batch form.

A plain function has a process to itself for each job, and the process is killed if it times out. An async
function, such as a call to a judge, runs many jobs in each process.
"""

import asyncio
import contextlib
import itertools
import time
from typing import Any, Self

from megarl.config import Config
from megarl.errors import RunError
from megarl.rewards import RewardRequest
from megarl.rewards.grader_host import timeout_failure
from megarl.rewards.score import Score, failure
from megarl.rewards.settings import read_settings
from megarl.sandbox.pool import STARTUP_SECONDS, ProcessDied, ProcessPool, SandboxProcess

_KEY = "reward.function"
_ASYNC_JOBS_PER_PROCESS = 32
_ASYNC_GRACE_SECONDS = 1  # a process times its async jobs itself, and gets this long to report a timeout


class GraderPool:
    """The graders of one reward function. It must be built on the event loop that then uses it."""

    def __init__(
        self,
        spec: str,
        workers: int,
        timeout: float,
        kwargs: dict[str, Any] | None = None,
        max_jobs: int | None = None,
    ) -> None:
        """Starts `workers` processes in the background. `max_jobs` limits the jobs of all together."""
        self._timeout = timeout
        # These two are known once a process has loaded the function.
        self._is_async = False
        self._takes_group = False
        self._max_jobs = asyncio.Semaphore(max_jobs) if max_jobs else contextlib.nullcontext()
        self._processes = ProcessPool(
            _KEY,
            "megarl.rewards.grader_host:GraderHost",
            (spec, kwargs or {}, timeout),
            workers,
            limit_key="reward.workers",
            prepare=self._load_function,
        )
        self._starting = asyncio.create_task(self._start_processes(workers))
        # These serve async functions only. The queue holds a grader once for each job that it can take.
        self._async_graders = [_AsyncGrader(self._processes, timeout) for _ in range(workers)]
        self._async_slots: asyncio.Queue[_AsyncGrader] = asyncio.Queue()
        for grader in self._async_graders * _ASYNC_JOBS_PER_PROCESS:
            self._async_slots.put_nowait(grader)
        self._retry_lock = asyncio.Lock()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        reward = config.reward
        assert reward.function
        settings = read_settings(reward.function, reward.kwargs)
        timeout, max_jobs = settings.timeout(config), settings.jobs_per_engine(config)
        return cls(reward.function, reward.workers, timeout, reward.kwargs, max_jobs)

    async def takes_group(self) -> bool:
        """Says whether the function must get all of a group's samples in one call of `grade_group`."""
        await asyncio.shield(self._starting)
        return self._takes_group

    async def grade(self, request: RewardRequest) -> Score:
        """Returns the score, which holds any failure. Raises only if the function cannot be loaded."""
        [score] = await self._run_job([request])
        return score

    async def grade_group(self, requests: list[RewardRequest]) -> list[Score]:
        """Grades the samples of one group, with a function of any form."""
        if requests and await self.takes_group():
            return await self._run_job(requests)
        return await asyncio.gather(*map(self.grade, requests))

    async def close(self) -> None:
        self._starting.cancel()
        await asyncio.gather(self._starting, return_exceptions=True)
        for grader in self._async_graders:
            grader.stop(failure("the reward function's process was stopped"))
        await self._processes.close()

    async def _run_job(self, requests: list[RewardRequest]) -> list[Score]:
        await asyncio.shield(self._starting)
        async with self._max_jobs:
            if not self._is_async:
                return await self._run_alone(requests, self._timeout)
            grader = await self._async_slots.get()
            try:
                scores = await grader.grade(requests)
            finally:
                self._async_slots.put_nowait(grader)
            if scores is not None:
                return scores
            # Each job of a lost process runs again alone, so that only the one at fault fails.
            async with self._retry_lock:
                return await self._run_alone(requests, self._timeout + _ASYNC_GRACE_SECONDS)

    async def _run_alone(self, requests: list[RewardRequest], timeout: float) -> list[Score]:
        async with self._processes.acquire() as process:
            process.send((0, requests))
            try:
                _, scores = await process.reply(timeout)
            except TimeoutError:
                return [timeout_failure(self._timeout)] * len(requests)
            except ProcessDied as error:
                return [_crash_failure(error)] * len(requests)
            process.reusable = True
            return scores

    async def _start_processes(self, count: int) -> None:
        async def start_one() -> None:
            async with self._processes.acquire() as process:
                process.reusable = True

        for error in await asyncio.gather(*(start_one() for _ in range(count)), return_exceptions=True):
            if error:
                raise error

    async def _load_function(self, process: SandboxProcess) -> None:
        process.send(None)
        try:
            reply = await process.reply(STARTUP_SECONDS)
        except TimeoutError:
            raise RunError(f"{_KEY}: is still importing after {STARTUP_SECONDS} s") from None
        except ProcessDied as error:
            raise RunError(f"{_KEY}: its process died while importing it ({error})") from None
        if isinstance(reply, str):
            raise RunError(reply)
        self._is_async, self._takes_group = reply


class _AsyncGrader:
    """Runs many jobs of an async function in one process, and replaces the process if it hangs or dies."""

    def __init__(self, processes: ProcessPool, timeout: float) -> None:
        self._processes = processes
        self._timeout = timeout
        self._process: SandboxProcess | None = None
        self._process_lock = asyncio.Lock()
        self._receiving: asyncio.Task[None] | None = None
        # A job ends with its scores, with one failure for all of its samples, or with None.
        self._jobs: dict[int, asyncio.Future[list[Score] | Score | None]] = {}
        self._job_ids = itertools.count()
        self._deadline = 0.0  # with no reply by then, the process's event loop must be blocked

    async def grade(self, requests: list[RewardRequest]) -> list[Score] | None:
        """Returns None if the process was lost while it ran several jobs, any of which may be at fault."""
        async with self._process_lock:
            if self._process is None:
                self._process = await self._processes.take()
                self._receiving = asyncio.create_task(self._receive_replies(self._process))
        if not self._jobs:
            self._extend_deadline()
        job = next(self._job_ids)
        self._process.post((job, requests))
        result = self._jobs[job] = asyncio.get_running_loop().create_future()
        while not result.done():
            await asyncio.wait([result], timeout=self._deadline - time.monotonic())
            if not result.done() and time.monotonic() >= self._deadline:
                self._lose_process(timeout_failure(self._timeout))
        outcome = result.result()
        return [outcome] * len(requests) if isinstance(outcome, Score) else outcome

    def stop(self, score: Score | None) -> None:
        """Kills the process, and gives all its unfinished jobs this result."""
        if self._process and self._receiving:
            self._receiving.cancel()
            self._processes.release(self._process)
            self._process = None
        for result in self._jobs.values():
            result.set_result(score)
        self._jobs.clear()

    async def _receive_replies(self, process: SandboxProcess) -> None:
        try:
            while True:
                job, scores = await process.receive()
                self._extend_deadline()
                self._jobs.pop(job).set_result(scores)
        except ProcessDied as error:
            self._lose_process(_crash_failure(error))

    def _lose_process(self, cause: Score) -> None:
        self.stop(cause if len(self._jobs) == 1 else None)

    def _extend_deadline(self) -> None:
        self._deadline = time.monotonic() + self._timeout + _ASYNC_GRACE_SECONDS


def _crash_failure(error: ProcessDied) -> Score:
    return failure(f"the reward function's process died ({error})")
