"""All rollout workers as one object, through which the dispatcher sends prompts and collects groups."""

import logging
import time
from contextlib import suppress

from megarl.batch import Batch
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.config import Config
from megarl.controller.frozen_checks import within_context
from megarl.engines.cache_load import LoadReport, Move
from megarl.engines.engine_group import EngineGroup
from megarl.engines.length_limits import prompt_limits
from megarl.errors import WorkerLost
from megarl.metrics.engine_metrics import EngineActivity
from megarl.rollout.schedule.dispatcher import HEALTH_CHECK_SECONDS, RolloutJob
from megarl.workers.rollout_worker import FinishedGroups, RolloutWorker

log = logging.getLogger(__name__)

_SPARE_TOKENS = 5  # SGLang refuses an input that leaves fewer of its context free
_REPORT_SECONDS = 0.5  # how long to wait for the workers' loads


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
        self._reporting: dict[int, Call[LoadReport]] = {}
        self._warned: set[str] = set()

    def __len__(self) -> int:
        return len(self._workers)

    def wait_until_ready(self) -> None:
        self._workers.wait(self._starting)
        self._engines.wait_until_ready()
        engines = self._urls, self._engines.attn_dp_sizes
        self._workers.wait(
            [self._workers.submit(rank, RolloutWorker.connect, *engines, rank) for rank in range(len(self))]
        )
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

    def report_loads(self) -> dict[int, LoadReport]:
        """Leaves out the workers that are slow to answer, so that a frozen one cannot hold up the others."""
        workers = self._workers
        for call in workers.ready(list(self._reporting.values()), 0):
            del self._reporting[call.rank]  # it came too late for the last round, and is out of date
        asked = [
            workers.submit(rank, RolloutWorker.report_load)
            for rank in range(len(self))
            if rank not in self._reporting
        ]
        reports: dict[int, LoadReport] = {}
        deadline = time.monotonic() + _REPORT_SECONDS
        while asked and (seconds := deadline - time.monotonic()) > 0:
            ready = workers.ready(asked, seconds)
            reports |= {call.rank: report for call, report in zip(ready, workers.wait(ready), strict=True)}
            asked = [call for call in asked if call.rank not in reports]
        self._reporting |= {call.rank: call for call in asked}
        return reports

    def move(self, by_engine: dict[int, list[Move]]) -> None:
        workers = self._workers
        workers.wait([workers.submit(rank, RolloutWorker.move, moves) for rank, moves in by_engine.items()])

    def take_activities(self) -> list[EngineActivity]:
        """Returns each worker's record since the last call."""
        return self._workers.call(RolloutWorker.take_activity)

    def log_tail(self, engine: int) -> str:
        return self._workers.log_tail(engine)

    def _request_finished(self, rank: int) -> None:
        self._collecting[rank] = self._workers.submit(rank, RolloutWorker.collect, HEALTH_CHECK_SECONDS)

    def _redirect_to_replaced_engines(self) -> None:
        if self._urls != self._engines.urls:
            self._urls = list(self._engines.urls)
            self._workers.call(RolloutWorker.redirect, self._urls)
