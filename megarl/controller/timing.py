"""Measures a step: the time of each phase, and the tokens and FLOPs that each model computed."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from megarl.batch import Batch
from megarl.training.pass_result import PassResult


@dataclass(frozen=True)
class TimelineSpan:
    """One bar of the step's timeline."""

    track: str
    name: str
    start: float  # on the wall clock, which nodes share
    seconds: float


class Timer:
    """Times the controller's phases: `with timer("sync"):` adds to the metric `time/sync`."""

    def __init__(self) -> None:
        self.spans: list[TimelineSpan] = []

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start, counter = time.time(), time.perf_counter()
        yield
        self.spans.append(TimelineSpan("controller", phase, start, time.perf_counter() - counter))

    @property
    def metrics(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for span in self.spans:
            totals[f"time/{span.name}"] += span.seconds
        return dict(totals)


class ComputeStats:
    """What one model's ranks computed in a step."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.spans: list[TimelineSpan] = []
        self.peak_memory_gb: list[float] = []  # by rank, as of the last pass
        self._naive_tokens = self._computed_tokens = 0
        self._flops = self.seconds = self._peak_flops = 0.0

    def count_naive_tokens(self, batch: Batch, passes: int = 1) -> None:
        """Counts the tokens that these passes would take with nothing skipped and no prompt shared."""
        lengths = batch.response_ids.lengths
        self._naive_tokens += passes * int((batch.prompt_ids.lengths + lengths)[lengths > 0].sum())

    def add(self, name: str, replicas: Sequence[PassResult]) -> None:
        seconds = max(result.seconds for result in replicas)  # the others wait for the slowest
        self.seconds += seconds
        for replica, result in enumerate(replicas):
            self._computed_tokens += result.tokens
            self._flops += result.flops
            self._peak_flops += result.peak_flops * seconds
            self.spans.append(
                TimelineSpan(f"{self.role} replica {replica}", name, result.start, result.seconds)
            )

    @property
    def metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {
            "tokens_computed": self._computed_tokens,
            "tokens_saved": self._naive_tokens - self._computed_tokens,
        }
        if self.seconds:
            metrics |= {
                "tokens_per_second": self._computed_tokens / self.seconds,
                "mfu": self._flops / self._peak_flops,
            }
        if peaks := self.peak_memory_gb:  # every rank's is in its own log
            metrics |= {"peak_memory_gb": max(peaks), "peak_memory_rank": peaks.index(max(peaks))}
        return {f"{self.role}/{name}": value for name, value in metrics.items()}


def timeline(spans: Sequence[TimelineSpan]) -> str:
    """The spans in the Trace Event format, which Perfetto opens."""
    tracks = {track: number for number, track in enumerate(dict.fromkeys(span.track for span in spans), 1)}
    origin = min(span.start for span in spans)
    names = [
        {"ph": "M", "name": "thread_name", "tid": n, "args": {"name": track}} for track, n in tracks.items()
    ]
    events = [
        {
            "ph": "X",
            "name": s.name,
            "tid": tracks[s.track],
            "ts": (s.start - origin) * 1e6,
            "dur": s.seconds * 1e6,
        }
        for s in sorted(spans, key=lambda span: span.start)
    ]
    return json.dumps({"traceEvents": [event | {"pid": 1} for event in (*names, *events)]})
