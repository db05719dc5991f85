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
from megarl.rollout.client import Client, Sampling
from megarl.rollout.episode import Episodes


@dataclass(frozen=True)
class Job:
    """One group to sample."""

    id: int
    prompt: Prompt
    samples: int
    sampling: Sampling


class RolloutWorker:
    def __init__(self, config: Config, folder: Path, url: str) -> None:
        # On a thread of its own, the loop goes on generating between the controller's calls.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._running: dict[int, Future[Batch]] = {}
        config = config.model_copy(update={"model": config.model.model_copy(update={"path": str(folder)})})

        async def start() -> tuple[Client, Episodes]:
            return Client(url), Episodes(config, max_prompt_tokens=0)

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

    def collect(self, ids: list[int]) -> list[Any]:
        """The groups, as references into Ray's object store."""
        groups = [self._running.pop(job) for job in ids]
        for finished in wait(groups, return_when=FIRST_EXCEPTION).done:
            finished.result()
        return put_groups([group.result() for group in groups])

    def _spawn[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
