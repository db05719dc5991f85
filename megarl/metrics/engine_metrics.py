"""What the engines did during a step: their idle time, their caches, and the long tail of responses."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class EngineActivity:
    """One rollout worker's record, since the step began."""

    busy_seconds: float = 0.0  # in which it had a group running
    end_times: list[float] = field(default_factory=list)  # of its responses, in seconds since then
    cache_use: list[float] = field(default_factory=list)  # readings of its engine's caches, from 0 to 1
    retractions: int = 0
    moves: int = 0
    verifications: int = 0  # under speculation, each yields one token more than the drafts that it accepts
    accepted_drafts: int = 0


def engine_metrics(activities: Sequence[EngineActivity], step_seconds: float) -> dict[str, float]:
    busy_seconds = statistics.mean(each.busy_seconds for each in activities)
    metrics = {
        "time/engine_idle": max(0.0, step_seconds - busy_seconds),
        "engine/retractions": sum(each.retractions for each in activities),
        "engine/moves": sum(each.moves for each in activities),
    }
    if readings := [reading for each in activities for reading in each.cache_use]:
        metrics["engine/cache_use"] = statistics.fmean(readings)
        metrics["engine/cache_use_max"] = max(readings)
    if end_times := [time for each in activities for time in each.end_times]:
        metrics["engine/tail_fraction"] = tail_fraction(end_times)
    if verifications := sum(each.verifications for each in activities):
        metrics["rollout/accept_length"] = (
            1 + sum(each.accepted_drafts for each in activities) / verifications
        )
    return metrics


def tail_fraction(end_times: Sequence[float]) -> float:
    """The share of the generation's time in which only the last tenth of the responses was left."""
    return float(1 - np.quantile(end_times, 0.9, method="inverted_cdf") / max(end_times))
