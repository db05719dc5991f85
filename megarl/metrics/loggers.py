"""Sends each step's metrics to `metrics.jsonl`, TensorBoard and Weights & Biases."""

import importlib.util
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.secrets import without_secrets
from megarl.errors import InputError

FORMAT_VERSION = 1


def check_loggers(config: Config) -> None:
    if "wandb" in config.run.loggers and importlib.util.find_spec("wandb") is None:
        raise InputError("run.loggers: wandb is not installed; install megarl[wandb]")


class MetricsLog:
    """The first write drops what an earlier attempt logged from that step on, as those steps run again."""

    def __init__(self, config: Config) -> None:
        assert config.run.dir is not None
        self._config, self._folder = config, Path(config.run.dir)
        self._path = self._folder / "metrics.jsonl"
        self._started = False
        self._tensorboard: Any = None
        (self._folder / "logs").mkdir(parents=True, exist_ok=True)
        # Now, so that a failed login costs no step.
        self._wandb = _start_wandb(config, self._folder) if "wandb" in config.run.loggers else None

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._started:
            self._start(step)
        finite = {name: value for name, value in metrics.items() if name != "step" and math.isfinite(value)}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(
                json.dumps({"step": step, "format_version": FORMAT_VERSION} | finite, default=float) + "\n"
            )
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

    def _start(self, step: int) -> None:
        self._started = True
        _drop_steps(self._path, step)
        if "tensorboard" in self._config.run.loggers:
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(self._folder / "logs" / "tensorboard", purge_step=step)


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


def _drop_steps(path: Path, first: int) -> None:
    """Cuts the file before step `first`, and before a last line that a crash left unfinished."""
    with path.open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            step = re.search(rb'"step": ?(\d+)', line)
            if not line.endswith(b"\n") or (step and int(step[1]) >= first):
                break
            size += len(line)
        file.truncate(size)


def _start_wandb(config: Config, folder: Path) -> Any:
    import wandb

    id_file = folder / "logs" / "wandb_id"
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex[:16])
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "megarl"),
        name=os.environ.get("WANDB_NAME", folder.name),
        id=id_file.read_text().strip(),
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
