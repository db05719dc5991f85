"""Sends each step's metrics to `metrics.jsonl`, TensorBoard and Weights & Biases."""

import importlib.util
import json
import math
import os
import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.run_location import origin_of
from megarl.config.secrets import without_secrets
from megarl.errors import InputError, suggest
from megarl.utils.files import name_file_on_error

FORMAT_VERSION = 1


def check_loggers(config: Config) -> None:
    if "wandb" in config.run.loggers and importlib.util.find_spec("wandb") is None:
        raise InputError("run.loggers: wandb is not installed; install megarl[wandb]")


@dataclass(frozen=True)
class _Line:
    step: int
    names: frozenset[str]


class MetricsLog:
    """Keeps a line for each step. A step's metrics may come in parts: its validation comes last."""

    def __init__(self, config: Config) -> None:
        assert config.run.dir is not None
        self._config, self._folder = config, Path(config.run.dir)
        self._path = self._folder / "metrics.jsonl"
        self._line: _Line | None = None  # the file's last, from the first write on
        self._tensorboard: Any = None
        (self._folder / "logs").mkdir(parents=True, exist_ok=True)
        # Now, so that a failed login costs no step.
        self._wandb = _start_wandb(config, self._folder) if "wandb" in config.run.loggers else None

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Starts the step's line, or adds to it the metrics that it lacks."""
        last = self._line or self._start(step)
        written = last.names if last.step == step else frozenset()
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
        self._line = _Line(step, written.union(new))
        finite = {name: value for name, value in new.items() if name not in ("step", "format_version")}
        if self._tensorboard:
            for name, value in finite.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()
        if self._wandb:
            self._wandb.log({"step": step} | finite)

    def close(self, *, finished: bool = True) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.finish(exit_code=0 if finished else 1)
        self._tensorboard = self._wandb = None

    def _start(self, step: int) -> _Line:
        """Returns the last line that an earlier attempt wrote."""
        drop_steps(self._folder, step + 1)
        *_, last = [{"step": -1}, *read_metrics(self._folder)]
        if "tensorboard" in self._config.run.loggers:
            from torch.utils.tensorboard import SummaryWriter

            first_new = step + 1 if last["step"] == step else step
            self._tensorboard = SummaryWriter(self._folder / "logs" / "tensorboard", purge_step=first_new)
        self._line = _Line(int(last["step"]), frozenset([*last, "format_version"]))
        return self._line


def _replace_end(path: Path, old: bytes, new: bytes) -> None:
    """In one write, so that a kill leaves the file as it was or as it is to be. So does a full disk."""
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
    """A run's lines so far, less one that is still being written."""
    path, steps = run / "metrics.jsonl", []
    if not path.exists():
        return []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        try:
            step = json.loads(line) if line.strip() else None
            if step is not None and "step" not in step:
                raise ValueError("it has no step")
        except (TypeError, ValueError) as error:
            if not line.endswith(b"\n"):
                break
            raise InputError(f"{path}:{number}: not a line of metrics: {error}") from None
        if step is not None:
            if (version := step.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise InputError(f"{path}:{number}: format_version {version} needs a newer megarl")
            steps.append(step)
    return steps


def suggest_metric(metric: str, logged: Collection[str]) -> str:
    """The end of a message about a metric that is not logged. One of its own section is preferred."""
    of_its_section = [name for name in logged if name.startswith(metric.partition("/")[0])]
    return suggest(metric, of_its_section) or suggest(metric, logged)


def drop_steps(run: Path, first: int) -> None:
    """Cuts `metrics.jsonl` before step `first`, and before a last line that a crash left unfinished."""
    with (run / "metrics.jsonl").open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            step = re.search(rb'"step": ?(\d+)', line)
            if not line.endswith(b"\n") or (step and int(step[1]) >= first):
                break
            size += len(line)
        file.truncate(size)


def wandb_id(run: Path) -> str:
    """A resumed or moved run keeps its id. A copy gets its own, or it would log into the original's."""

    def stored_in(folder: Path | None) -> str | None:
        file = folder / "logs" / "wandb_id" if folder else None
        return file.read_text().strip() if file and os.access(file, os.R_OK) else None

    if (own := stored_in(run)) and own != stored_in(origin_of(run)):
        return own
    (run / "logs" / "wandb_id").write_text(own := uuid.uuid4().hex[:16])
    return own


def _start_wandb(config: Config, folder: Path) -> Any:
    import wandb

    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "megarl"),
        name=os.environ.get("WANDB_NAME", folder.name),
        id=wandb_id(folder),
        resume="allow",
        dir=folder / "logs",
        config=without_secrets(config).model_dump(mode="json", exclude={"cluster": {"env"}}),
        # The command line and the console may hold secrets, and this host's load says little of a cluster's.
        settings=wandb.Settings(
            console="off", x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True
        ),
    )
    # W&B's own step cannot go back, and a resumed run's can.
    run.define_metric("*", step_metric="step")
    return run
