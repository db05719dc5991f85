"""The services in `run.loggers` that get a run's metrics. Each is an extra of the same name."""

import importlib.util
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from megarl.config import Config
from megarl.errors import InputError

# For each, its client's module, and the class that uses it. Neither is imported unless it is chosen.
_TRACKERS = {
    "wandb": ("wandb", "megarl.metrics.trackers.wandb_tracker:WandbTracker"),
    "mlflow": ("mlflow", "megarl.metrics.trackers.mlflow_tracker:MlflowTracker"),
    "prometheus": ("prometheus_client", "megarl.metrics.trackers.prometheus_tracker:PrometheusTracker"),
}


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, *, finished: bool) -> None: ...


def check_loggers(config: Config) -> None:
    for name, (client, _) in _TRACKERS.items():
        if name in config.run.loggers and importlib.util.find_spec(client) is None:
            raise InputError(f"run.loggers: {name} is not installed; install megarl[{name}]")


def start_trackers(config: Config, run: Path) -> list[Tracker]:
    trackers: list[Tracker] = []
    try:
        for name, (_, tracker_class) in _TRACKERS.items():
            if name in config.run.loggers:
                trackers.append(pkgutil.resolve_name(tracker_class)(config, run))
    except BaseException:
        for tracker in trackers:
            tracker.close(finished=False)
        raise
    return trackers
