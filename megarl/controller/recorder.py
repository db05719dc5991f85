"""Has the token worker write each step's rollout file and compute its metrics, during the weight sync."""

from megarl.batch import Batch
from megarl.cluster.worker_group import Call, WorkerGroup
from megarl.errors import WorkerLost
from megarl.workers.token_worker import TokenWorker


class Recorder:
    def __init__(self, worker: WorkerGroup[TokenWorker]) -> None:
        self._worker = worker
        self._unrecorded: tuple[Batch, int] | None = None
        self._calls: list[Call[dict[str, float]]] = []

    def begin(self, batch: Batch, step: int) -> None:
        self._unrecorded = batch, step
        self._calls = self._worker.submit_all(TokenWorker.record, batch, step)

    def finish(self) -> dict[str, float]:
        """Waits for the file, and returns the batch's metrics. A call after a failed one writes it again."""
        if self._unrecorded is None:
            return {}
        calls, self._calls = self._calls, []
        calls = calls or self._worker.submit_all(TokenWorker.record, *self._unrecorded)
        try:
            [metrics] = self._worker.wait(calls)
        except WorkerLost:
            self._unrecorded = None  # a second try would only wait for it again
            raise
        self._unrecorded = None
        return metrics
