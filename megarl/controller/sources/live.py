"""Where the loop's batches come from."""

from collections.abc import Iterator
from typing import Protocol

from megarl.batch import Batch
from megarl.cluster.object_store import store
from megarl.config import Config
from megarl.controller.engine_recovery import Healer
from megarl.controller.grading_failures import GradingCheck
from megarl.controller.rollout_workers import RolloutWorkers
from megarl.controller.timing import Timer
from megarl.data import Position
from megarl.errors import RunError
from megarl.metrics.batch_metrics import reward_metrics, sampling_metrics
from megarl.rollout.schedule.buffer import Buffer
from megarl.sync.coordinator import WeightSync


class Source(Protocol):
    sampling_metrics: dict[str, float]  # of the last batch, once all of it is drawn

    @property
    def positions(self) -> dict[str, Position]:
        """By task, what a resumed run needs to draw the batches that are still to come."""

    def draw(self, step: int, version: int, timer: Timer, *, whole: bool) -> Iterator[tuple[Batch, bool]]:
        """The step's batch, whole or in parts as its groups finish, each with whether it is the last."""

    def refresh(self, version: int, timer: Timer, *, changed: bool) -> None:
        """Called after each step's update."""

    def metrics(self, seconds: float) -> dict[str, float]:
        """Its other metrics of the step, which has ended after so many seconds."""


class RecordedSource:
    """The same batch at every step."""

    def __init__(self, batch: Batch) -> None:
        self.positions: dict[str, Position] = {}
        self.sampling_metrics: dict[str, float] = {}
        self._batch = store(batch)

    def draw(self, step: int, version: int, timer: Timer, *, whole: bool) -> Iterator[tuple[Batch, bool]]:
        with timer("rollout"):
            batch = self._batch
        yield batch, True

    def refresh(self, version: int, timer: Timer, *, changed: bool) -> None:
        """No engine needs the weights."""

    def metrics(self, seconds: float) -> dict[str, float]:
        return {}


class LiveSource:
    """Rollouts of the actor's own weights."""

    def __init__(
        self,
        config: Config,
        buffer: Buffer,
        workers: RolloutWorkers,
        sync: WeightSync,
        healer: Healer,
    ) -> None:
        self._config, self._buffer, self._workers = config, buffer, workers
        self._sync, self._healer = sync, healer
        self._grading = GradingCheck(config)
        self.sampling_metrics: dict[str, float] = {}
        self._busy_before = 0.0

    @property
    def positions(self) -> dict[str, Position]:
        return self._buffer.positions

    def draw(self, step: int, version: int, timer: Timer, *, whole: bool) -> Iterator[tuple[Batch, bool]]:
        buffer, self.sampling_metrics = self._buffer, {}
        with timer("rollout"):
            self._busy_before = self._workers.busy_seconds()
            buffer.begin(step)
        is_last = False
        while not is_last:
            with timer("rollout"):
                groups = sorted(buffer.take(whole=whole), key=lambda group: int(group.group[0]))
                part = Batch.cat(groups) if groups else buffer.used[0].select([])
                self._check_staleness(part, version)
                is_last = buffer.is_complete
                if is_last:
                    self._end_sampling()
            yield part, is_last

    def refresh(self, version: int, timer: Timer, *, changed: bool) -> None:
        with timer("sync"):
            self._sync.push(version, changed=changed)

    def metrics(self, seconds: float) -> dict[str, float]:
        busy = self._workers.busy_seconds() - self._busy_before
        return {"sync/bytes": self._sync.bytes_sent, "time/engine_idle": max(0.0, seconds - busy)}

    def _end_sampling(self) -> None:
        sampled = Batch.cat(self._buffer.used)
        self._healer.note_success()
        self._grading.check(sampled)
        self.sampling_metrics |= reward_metrics(sampled)
        if self._config.algorithm.dynamic_sampling:
            dropped = [int(group.group[0]) for group in self._buffer.dropped]
            self.sampling_metrics |= sampling_metrics(sampled, dropped)
        self._sync.yield_to_trainer()

    def _check_staleness(self, batch: Batch, version: int) -> None:
        lag = version - batch.weight_version[batch.response_ids.lengths > 0]
        if not len(lag):
            return
        if lag.max() > self._config.rollout.max_staleness or lag.min() < 0:
            raise RunError("an engine sampled with other weights than it was given; is it shared?")
        of_earlier_parts = self.sampling_metrics.get("rollout/staleness", 0)
        self.sampling_metrics["rollout/staleness"] = max(int(lag.max()), of_earlier_parts)
