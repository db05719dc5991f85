"""The worker beside one engine. It templates prompts, parses replies and grades."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.batch import Batch
from megarl.cluster.store import put_groups
from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.engines.client import Client, Sampling
from megarl.episodes.episode import Episodes


@dataclass(frozen=True)
class Job:
    """One group to sample."""

    id: int
    prompt: Prompt
    samples: int
    sampling: Sampling


class RolloutWorker:
    def __init__(self, config: Config, folder: Path, url: str, key: str) -> None:
        # On a thread of its own, the loop goes on generating between the controller's calls.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._running: dict[int, Future[Batch]] = {}
        config = config.model_copy(update={"model": config.model.model_copy(update={"path": str(folder)})})

        async def start() -> tuple[Client, Episodes]:
            return Client(url, key), Episodes(config, max_prompt_tokens=0)

        self._client, self._episodes = self._spawn(start()).result()

    def limit_prompts(self, tokens: int) -> None:
        """Known only once the engines have started."""
        self._episodes.max_prompt_tokens = tokens

    def submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            generate = self._client.for_group(job.sampling, job.samples)
            self._running[job.id] = self._spawn(
                self._episodes.run_group(job.prompt, job.id, job.samples, generate)
            )

    def collect(self, ids: list[int], url: str, seconds: float) -> list[Any] | None:
        """The groups, as references into Ray's object store; None if they take longer than `seconds`."""
        self._client.url = url  # the engine may have been replaced
        finished, unfinished = wait([self._running[job] for job in ids], seconds, FIRST_EXCEPTION)
        for group in finished:
            group.result()
        return None if unfinished else put_groups([self._running.pop(job).result() for job in ids])

    def _spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
