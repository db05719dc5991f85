"""All rollout workers as one object, through which the dispatcher sends prompts and collects groups."""

import logging
import statistics
from contextlib import suppress

from megarl.batch import Batch
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.config import Config
from megarl.controller.frozen_checks import within_context
from megarl.engines.engine_group import EngineGroup
from megarl.engines.length_limits import prompt_limits
from megarl.errors import WorkerLost
from megarl.rollout.schedule.dispatcher import HEALTH_CHECK_SECONDS, RolloutJob
from megarl.workers.rollout_worker import FinishedGroups, RolloutWorker

log = logging.getLogger(__name__)

_SPARE_TOKENS = 5  # SGLang refuses an input that leaves fewer of its context free


class RolloutWorkers:
    def __init__(
        self, config: Config, nodes: Nodes, engines: EngineGroup, frozen_context: int | None = None
    ) -> None:
        """Launches a worker beside each engine, and does not wait for them.

        `frozen_context` is the most tokens that the teacher and the reference read.
        """
        self._frozen_context = frozen_context
        self._config, self._engines, self._urls = config, engines, list(engines.urls)
        slots = [slots[0] for slots in nodes.placement.engines] or [Slot(0, 0)] * len(engines.urls)
        self._workers: WorkerGroup[RolloutWorker] = nodes.start_workers(
            "rollout", slots, uses_devices=False, max_concurrency=2
        )
        # The workers divide a judge's concurrency among the engines, so they must know how many there are.
        config = config.updated({"rollout.engines": len(engines.urls)})
        folders = [nodes.model_folders[slot.node] for slot in slots]
        self._starting = [
            self._workers.build(rank, RolloutWorker, config, folders[rank], url, engines.key, engines.adapter)
            for rank, url in enumerate(engines.urls)
        ]
        self._collecting: dict[int, Call[FinishedGroups]] = {}
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self._workers)

    def wait_until_ready(self) -> None:
        self._workers.wait(self._starting)
        self._engines.wait_until_ready()
        counts = enumerate(self._engines.attn_dp_sizes)
        self._workers.wait([self._workers.submit(rank, RolloutWorker.set_dp_ranks, n) for rank, n in counts])
        config, capacity = self._config, self._engines.max_request_tokens
        training, validating = prompt_limits(config, capacity, "the engine's context and cache")
        training = within_context(config, training, self._frozen_context)
        self._workers.call(RolloutWorker.limit_prompts, training, capacity - _SPARE_TOKENS, validating)

    def submit(self, by_engine: dict[int, dict[int, RolloutJob]]) -> None:
        self._redirect_to_replaced_engines()
        workers = self._workers
        workers.wait([workers.submit(rank, RolloutWorker.submit, jobs) for rank, jobs in by_engine.items()])

    def cancel(self, by_engine: dict[int, list[int]]) -> None:
        workers = self._workers
        workers.wait([workers.submit(rank, RolloutWorker.cancel, ids) for rank, ids in by_engine.items()])
        if not self._config.rollout.max_staleness:
            # Nothing else is in flight, and SGLang takes seconds to notice a closed connection.
            with suppress(WorkerLost):  # the sync replaces a dead engine
                self._engines.post("abort_request", abort_all=True)

    def collect(self, seconds: float) -> dict[int, Batch]:
        self._redirect_to_replaced_engines()
        for rank in range(len(self)):
            if rank not in self._collecting:
                self._request_finished(rank)
        ready = self._workers.ready(list(self._collecting.values()), seconds)
        groups: dict[int, Batch] = {}
        for call, collected in zip(ready, self._workers.wait(ready), strict=True):
            groups |= collected.groups
            for warning in sorted(set(collected.warnings) - self._warned):
                log.warning("%s", warning)
                self._warned.add(warning)
            self._request_finished(call.rank)
        return groups

    def busy_seconds(self) -> float:
        """The total time for which an engine has had requests, averaged over the engines."""
        return statistics.mean(self._workers.call(RolloutWorker.busy_seconds))

    def log_tail(self, engine: int) -> str:
        return self._workers.log_tail(engine)

    def _request_finished(self, rank: int) -> None:
        self._collecting[rank] = self._workers.submit(rank, RolloutWorker.collect, HEALTH_CHECK_SECONDS)

    def _redirect_to_replaced_engines(self) -> None:
        for rank, url in enumerate(self._engines.urls):
            if url != self._urls[rank]:
                self._workers.call_one(rank, RolloutWorker.redirect, url)
                self._urls[rank] = url
