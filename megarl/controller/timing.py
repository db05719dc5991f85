"""Times the phases of a step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Timer:
    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        name = f"time/{phase}"
        self.metrics[name] = self.metrics.get(name, 0.0) + time.perf_counter() - start
