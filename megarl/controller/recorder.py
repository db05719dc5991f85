"""Has each step's metrics computed and its rollout file written, beside the loop."""

from megarl.batch import Batch
from megarl.cluster.workers import Call, WorkerGroup
from megarl.errors import RunError, WorkerLost
from megarl.workers.tokens import TokenWorker


class Recorder:
    def __init__(self, worker: WorkerGroup[TokenWorker]) -> None:
        self._worker = worker
        self._calls: list[Call[dict[str, float]]] = []
        self._step = 0

    def begin(self, batch: Batch, step: int) -> None:
        self._calls, self._step = self._worker.submit_all(TokenWorker.record, batch, step), step

    def metrics(self) -> dict[str, float]:
        """Of the last batch. They come before its file is written."""
        return self._worker.wait(self._calls)[0]

    def is_written(self, step: int, *, wait: bool) -> bool:
        return self._worker.call_one(0, TokenWorker.is_written, step, wait=wait)

    def close(self, error: type[BaseException] | None) -> None:
        """Waits for the last file, unless a lost worker may have taken its tokens with it."""
        if not self._calls or error is WorkerLost:
            return
        try:
            self.is_written(self._step, wait=True)
        except RunError:
            if error is None:  # else that is the failure to report
                raise
