"""Sends each step's metrics to `metrics.jsonl`, to TensorBoard, and to the services in `trackers/`."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.errors import InputError, suggest
from megarl.metrics.trackers import start_trackers
from megarl.utils.files import name_file_on_error

FORMAT_VERSION = 1


@dataclass(frozen=True)
class _LastLine:
    """The last line of `metrics.jsonl`, to which more of its step's metrics may be added."""

    step: int
    metric_names: frozenset[str]


class MetricsLog:
    """Writes one JSON line for each step. A step's metrics may come in parts, with its validation last."""

    def __init__(self, config: Config) -> None:
        assert config.run.dir is not None
        self._config = config
        self._folder = Path(config.run.dir)
        self._path = self._folder / "metrics.jsonl"
        self._last_line: _LastLine | None = None  # known from the first write on
        self._tensorboard: Any = None
        (self._folder / "logs").mkdir(parents=True, exist_ok=True)
        # They start now, so that a failed login shows before a step has been trained.
        self._trackers = start_trackers(config, self._folder)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Starts a line for the step. If it has one, adds the metrics that the line does not have yet."""
        last = self._last_line or self._open(step)
        written = last.metric_names if last.step == step else frozenset()
        line = {"step": step, "format_version": FORMAT_VERSION} | dict(metrics) | {"step": step}
        new = {name: value for name, value in line.items() if name not in written and math.isfinite(value)}
        if not new:
            return
        text = json.dumps(new, default=float) + "\n"
        with name_file_on_error(self._path):
            if written:
                _replace_end(self._path, b"}\n", f", {text.removeprefix('{')}".encode())
            else:
                _replace_end(self._path, b"", text.encode())
        self._last_line = _LastLine(step, written.union(new))
        scalars = {name: value for name, value in new.items() if name not in ("step", "format_version")}
        if self._tensorboard:
            for name, value in scalars.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()
        for tracker in self._trackers:
            tracker.log(step, scalars)

    def close(self, *, finished: bool = True) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        for tracker in self._trackers:
            tracker.close(finished=finished)
        self._tensorboard, self._trackers = None, []

    def _open(self, step: int) -> _LastLine:
        """Drops what an earlier attempt logged after this step, and returns the last line that is left."""
        drop_steps(self._folder, step + 1)
        lines = read_metrics(self._folder)
        last = lines[-1] if lines else {"step": -1}
        if "tensorboard" in self._config.run.loggers:
            from torch.utils.tensorboard import SummaryWriter

            first_new = step + 1 if last["step"] == step else step
            self._tensorboard = SummaryWriter(self._folder / "logs" / "tensorboard", purge_step=first_new)
        self._last_line = _LastLine(int(last["step"]), frozenset([*last, "format_version"]))
        return self._last_line


def _replace_end(path: Path, old: bytes, new: bytes) -> None:
    """Replaces the file's last bytes in one write, so that neither a kill nor a full disk corrupts it."""
    with path.open("r+b", buffering=0) as file:
        start = file.seek(-len(old), os.SEEK_END)
        try:
            while new:
                new = new[file.write(new) :]
        except OSError:
            with suppress(OSError):
                file.truncate(start + len(old))
                os.pwrite(file.fileno(), old, start)
            raise


def read_metrics(run: Path) -> list[dict[str, float]]:
    """Returns the metrics of each step so far. A last line that is still being written is ignored."""
    path = run / "metrics.jsonl"
    if not path.exists():
        return []
    steps = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        try:
            step = json.loads(line) if line.strip() else None
            if step is not None and "step" not in step:
                raise ValueError("it has no step")
        except (TypeError, ValueError) as error:
            if not line.endswith(b"\n"):
                break
            raise InputError(
                f"{path}:{number}: this is not a line of metrics ({error}). Correct or delete it"
            ) from None
        if step is not None:
            version = step.pop("format_version", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise InputError(f"{path}:{number}: format_version {version} needs a newer megarl")
            steps.append(step)
    return steps


def suggest_metric(metric: str, logged: Collection[str]) -> str:
    """Returns a "did you mean" hint for a metric that is not logged, if possible with the same prefix."""
    with_same_prefix = [name for name in logged if name.startswith(metric.partition("/")[0])]
    return suggest(metric, with_same_prefix) or suggest(metric, logged)


def drop_steps(run: Path, first: int) -> None:
    """Removes step `first` and later ones from `metrics.jsonl`, and a line that a crash left unfinished."""
    with (run / "metrics.jsonl").open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            step = re.search(rb'"step": ?(\d+)', line)
            if not line.endswith(b"\n") or (step and int(step[1]) >= first):
                break
            size += len(line)
        file.truncate(size)
