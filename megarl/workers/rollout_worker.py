"""The rollout worker runs beside one engine, and turns the dispatcher's jobs into graded groups.

It applies the chat template, calls the engines, parses and grades the responses, and puts their tokens into
Ray's object store.
"""

import asyncio
import logging.handlers
import queue
import threading
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megarl.batch import Batch
from megarl.chat.placeholders import ImageSpan
from megarl.cluster.object_store import store_batch
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.engines.cache_load import LoadReport, Move
from megarl.engines.completion import Completion
from megarl.engines.generation_client import EngineClient
from megarl.metrics.engine_metrics import EngineActivity
from megarl.rollout.groups import GroupSampler
from megarl.rollout.schedule.dispatcher import RolloutJob


@dataclass(frozen=True)
class FinishedGroups:
    groups: dict[int, Batch]  # by ticket number; their tokens are in the object store
    warnings: list[str]  # for the controller to show, as users would not find them in a worker's log


class RolloutWorker:
    """Ray runs two of its calls at a time, so that jobs can arrive while `collect` waits."""

    def __init__(self, config: Config, folder: Path, url: str, key: str, adapter: str | None = None) -> None:
        # The event loop has its own thread, so that generation goes on between the controller's calls.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._finished: queue.SimpleQueue[tuple[int, asyncio.Task[Batch]]] = queue.SimpleQueue()
        # Only the loop's thread touches these four.
        self._running: dict[int, asyncio.Task[Batch]] = {}
        self._activity = EngineActivity()
        self._activity_start = time.monotonic()
        self._busy_counted_until = self._activity_start
        config = config.updated({"model.path": str(folder)})
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        handler = logging.handlers.QueueHandler(self._warnings)
        handler.setLevel(logging.WARNING)
        logging.getLogger("megarl.rollout").addHandler(handler)

        async def connect() -> EngineClient:
            return EngineClient(url, key, adapter=adapter, speculates=config.rollout.speculation != "none")

        async def start(configs: dict[str, Config]) -> dict[str, GroupSampler]:
            samplers = {}
            for task, task_config in configs.items():
                with naming_task(task):
                    samplers[task] = GroupSampler(task_config, max_prompt_tokens=0)
                    await samplers[task].wait_until_ready()
            return samplers

        self._samplers = self._on_loop(start(config.task_configs))
        self._validation_samplers = self._samplers | self._on_loop(start(config.validation_configs))
        self._client = self._on_loop(connect())

    def limit_prompts(self, by_task: dict[str, int], input_tokens: int, validating: dict[str, int]) -> None:
        """Sets the limits that are known only once the engines have started.

        `by_task` is each task's longest prompt, and `validating` the same for validation. `input_tokens` is
        the longest input that the engine takes at any turn.
        """
        for task, tokens in by_task.items():
            self._samplers[task].set_token_limits(tokens, input_tokens)
        for task, tokens in validating.items():  # only the tasks whose validation has its own length limit
            self._validation_samplers[task].set_token_limits(tokens, input_tokens)

    def connect(self, urls: list[str], dp_sizes: list[int], engine: int) -> None:
        """Names all engines, whose `attn_dp_size` is also known only once they have started."""
        self._client.connect(urls, dp_sizes, engine)

    def redirect(self, urls: list[str]) -> None:
        """Points the worker at the engines that have replaced dead ones."""
        self._client.urls = urls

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
        """Returns the groups that have finished, after waiting up to `seconds` for the first."""
        groups = {ticket: store_batch(task.result()) for ticket, task in _take_all(self._finished, seconds)}
        return FinishedGroups(groups, [record.getMessage() for record in _take_all(self._warnings, 0)])

    def report_load(self) -> LoadReport:
        async def report() -> LoadReport:
            report = await self._client.report_load()
            if any(load.running for load in report.loads):
                self._activity.cache_use += [load.used_tokens / load.capacity for load in report.loads]
            return report

        return self._on_loop(report())

    def move(self, moves: list[Move]) -> None:
        async def move() -> None:
            await asyncio.gather(*map(self._client.move, moves))

        self._on_loop(move())

    def take_activity(self) -> EngineActivity:
        """Returns what has happened since the last call."""

        async def take() -> EngineActivity:
            self._count_busy_time()
            client = self._client
            activity = replace(
                self._activity,
                retractions=client.retractions,
                moves=client.moves,
                verifications=client.verifications,
                accepted_drafts=client.accepted_drafts,
            )
            client.retractions = client.moves = client.verifications = client.accepted_drafts = 0
            self._activity = EngineActivity()
            self._activity_start = time.monotonic()
            return activity

        return self._on_loop(take())

    def _start(self, ticket: int, job: RolloutJob) -> None:
        def finish(task: asyncio.Task[Batch]) -> None:
            self._count_busy_time()
            del self._running[ticket]
            if not task.cancelled():
                self._finished.put((ticket, task))

        sampler = (self._validation_samplers if job.is_validation else self._samplers)[job.prompt.task]
        sampling = replace(job.sampling, stop_token_ids=sampler.stop_token_ids)
        sample = self._client.for_group(sampling, job.samples)

        async def generate(
            input_ids: list[int], max_tokens: int, stop: Sequence[str] = (), images: Sequence[ImageSpan] = ()
        ) -> Completion:
            completion = await sample(input_ids, max_tokens, stop, images)
            self._activity.end_times.append(time.monotonic() - self._activity_start)
            return completion

        group = sampler.run_group(job.prompt, job.group, job.samples, generate, job.step, job.is_validation)
        self._running[ticket] = asyncio.create_task(group)
        self._running[ticket].add_done_callback(finish)

    def _count_busy_time(self) -> None:
        now = time.monotonic()
        if self._running:
            self._activity.busy_seconds += now - self._busy_counted_until
        self._busy_counted_until = now

    def _on_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _take_all[T](items: queue.SimpleQueue[T], seconds: float) -> list[T]:
    taken = []
    with suppress(queue.Empty):
        taken.append(items.get(timeout=seconds))
        while True:
            taken.append(items.get_nowait())
    return taken
