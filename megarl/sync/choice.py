"""Decides whether the next sync sends all weights or a delta."""

from collections import deque
from typing import Literal

type Kind = Literal["full", "delta"]

# A kind is judged by the faster of its last two syncs: the first pays for set-up, and any may be unlucky.
_TRIALS = 2
# The share of weights that a step changes moves with the learning rate, so the slower kind gets new trials.
_SYNCS_BETWEEN_TRIALS = 100


class SyncChoice:
    """Under `rollout.sync=auto`, times both kinds and takes the faster. Otherwise takes the kind named."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self._seconds: dict[Kind, deque[float]] = {
            "full": deque(maxlen=_TRIALS),
            "delta": deque(maxlen=_TRIALS),
        }
        self._syncs = 0

    @property
    def next(self) -> Kind:
        if self.mode != "auto":
            return "delta" if self.mode == "delta" else "full"
        for kind, seconds in self._seconds.items():
            if len(seconds) < _TRIALS:
                return kind
        return min(self._seconds, key=lambda kind: min(self._seconds[kind]))

    def record(self, kind: Kind, seconds: float) -> None:
        self._seconds[kind].append(seconds)
        self._syncs += 1
        if self._syncs % _SYNCS_BETWEEN_TRIALS == 0:
            self._seconds["full" if self.next == "delta" else "delta"].clear()
