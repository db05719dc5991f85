"""The worker beside one engine. It templates prompts, parses replies, grades, and stores the tokens."""

import asyncio
import logging.handlers
import queue
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.batch import Batch
from megarl.cluster.object_store import store
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.config.validation import validation_configs
from megarl.engines.client import Client
from megarl.rollout.groups import GroupSampler
from megarl.rollout.schedule.dispatcher import RolloutJob


@dataclass(frozen=True)
class FinishedGroups:
    groups: dict[int, Batch]  # by ticket, their tokens in the store
    warnings: list[str]  # about the user's agent or environment, who would not find them in a worker's log


class RolloutWorker:
    """Takes two calls at a time, so that jobs can arrive while `collect` waits."""

    def __init__(self, config: Config, folder: Path, url: str, key: str, adapter: str | None = None) -> None:
        # On a thread of its own, the loop goes on generating between the controller's calls.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._finished: queue.SimpleQueue[tuple[int, asyncio.Task[Batch]]] = queue.SimpleQueue()
        # Only the loop's thread touches these three.
        self._running: dict[int, asyncio.Task[Batch]] = {}
        self._busy_seconds = 0.0
        self._last_count = time.monotonic()
        config = config.model_copy(update={"model": config.model.model_copy(update={"path": str(folder)})})
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = logging.handlers.QueueHandler(self._warnings)
        handler.setLevel(logging.WARNING)
        logging.getLogger("megarl.rollout").addHandler(handler)

        async def connect() -> Client:
            return Client(url, key, adapter=adapter)

        async def start(configs: dict[str, Config]) -> dict[str, GroupSampler]:
            episodes = {}
            for task, own in configs.items():
                with naming_task(task):
                    episodes[task] = GroupSampler(own, max_prompt_tokens=0)
                    await episodes[task].wait_until_ready()
            return episodes

        self._episodes = self._on_loop(start(config.task_configs))
        self._validating = self._episodes | self._on_loop(start(validation_configs(config)))
        self._client = self._on_loop(connect())

    def limit_prompts(self, by_task: dict[str, int], input_tokens: int, validating: dict[str, int]) -> None:
        """Known only once the engines have started. `input_tokens` bounds what precedes any turn."""
        for task, tokens in by_task.items():
            self._episodes[task].set_token_limits(tokens, input_tokens)
        for task, tokens in validating.items():  # those with a cap of their own
            self._validating[task].set_token_limits(tokens, input_tokens)

    def set_dp_ranks(self, count: int) -> None:
        """The engine's `attn_dp_size`, which is likewise known once it has started."""
        self._client.dp_ranks = count

    def redirect(self, url: str) -> None:
        self._client.url = url

    def submit(self, jobs: dict[int, RolloutJob]) -> None:
        async def start() -> None:
            self._count_busy_time()
            for ticket, job in jobs.items():
                self._start(ticket, job)

        self._on_loop(start())

    def cancel(self, tickets: list[int]) -> None:
        async def cancel() -> None:
            for ticket in self._running.keys() & tickets:
                self._running[ticket].cancel()

        self._on_loop(cancel())

    def collect(self, seconds: float) -> FinishedGroups:
        """The groups that have finished. Waits so long for the first."""
        groups = {ticket: store(task.result()) for ticket, task in _take_all(self._finished, seconds)}
        return FinishedGroups(groups, [record.getMessage() for record in _take_all(self._warnings, 0)])

    def busy_seconds(self) -> float:
        """For how long it has had a group under way, in all."""

        async def read() -> float:
            self._count_busy_time()
            return self._busy_seconds

        return self._on_loop(read())

    def _start(self, ticket: int, job: RolloutJob) -> None:
        def finish(task: asyncio.Task[Batch]) -> None:
            self._count_busy_time()
            del self._running[ticket]
            if not task.cancelled():
                self._finished.put((ticket, task))

        generate = self._client.for_group(job.sampling, job.samples)
        episodes = (self._validating if job.is_validation else self._episodes)[job.prompt.task]
        group = episodes.run_group(job.prompt, job.group, job.samples, generate)
        self._running[ticket] = asyncio.create_task(group)
        self._running[ticket].add_done_callback(finish)

    def _count_busy_time(self) -> None:
        now = time.monotonic()
        if self._running:
            self._busy_seconds += now - self._last_count
        self._last_count = now

    def _on_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _take_all[T](items: queue.SimpleQueue[T], seconds: float) -> list[T]:
    taken = []
    with suppress(queue.Empty):
        taken.append(items.get(timeout=seconds))
        while True:
            taken.append(items.get_nowait())
    return taken
