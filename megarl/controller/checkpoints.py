"""A run's checkpoints: writing them atomically, pruning them, and reading their state."""

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megarl.config import Config
from megarl.config.secrets import without_secrets
from megarl.controller.folder import step_name, step_of
from megarl.data import Position
from megarl.errors import InputError
from megarl.models.folder import SMALL_FILES
from megarl.workers.trainer import TrainerWorker

if TYPE_CHECKING:
    from megarl.controller.recorder import Recorder
    from megarl.controller.trainers import TrainerGroup

FORMAT_VERSION = 3
MODEL_FILES = "huggingface"
STATE_FILE = "state.json"


@dataclass(frozen=True)
class Progress:
    """The controller's whole state. The schedule and all shuffles follow from it and the seed."""

    step: int = 0
    weight_version: int = 0
    positions: Mapping[str, Position] = field(default_factory=dict)  # by task

    def to_json(self) -> dict[str, Any]:
        """The position of a run without tasks stands at the top level."""
        tasks = {task: dataclasses.asdict(position) for task, position in self.positions.items()}
        stored = {"step": self.step, "weight_version": self.weight_version}
        if "" in tasks or not tasks:
            return stored | tasks.get("", dataclasses.asdict(Position()))
        return stored | {"tasks": tasks}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Progress":
        positions = {
            task: Position(own["prompts"], tuple(own.get("pending", ())))  # formats 1 and 2 had none
            for task, own in stored.get("tasks", {"": stored}).items()
        }
        return Progress(stored["step"], stored["weight_version"], positions)


def list_checkpoints(run: Path) -> list[Path]:
    """The committed ones, oldest first."""
    return sorted((path for path in (run / "checkpoints").glob("step_*") if not path.suffix), key=step_of)


def read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{checkpoint} is damaged ({error}); move it away to use an earlier one") from None
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{checkpoint}: format_version {state['format_version']} needs a newer megarl")
    return state


class Checkpoints:
    """A checkpoint is written as `step_N.partial` while training goes on, and committed by a rename."""

    def __init__(
        self, config: Config, run: Path, model_files: Path, data_fingerprint: str | dict[str, str]
    ) -> None:
        self._config, self._run, self._model_files, self._data = config, run, model_files, data_fingerprint
        self._writing: tuple[Progress, Sequence[TrainerGroup], Recorder] | None = None
        self._metrics: Mapping[str, float] = {}

    def begin(self, progress: Progress, trainers: Sequence["TrainerGroup"], recorder: "Recorder") -> None:
        self.commit(wait=True)
        self.discard_partial()
        folder = self._partial(progress)
        (folder / MODEL_FILES).mkdir(parents=True)
        for file in (file for pattern in SMALL_FILES for file in self._model_files.glob(pattern)):
            shutil.copyfile(file, folder / MODEL_FILES / file.name)
        for trainer in trainers:
            (folder / trainer.role).mkdir()
            trainer.workers.call(TrainerWorker.begin_save, folder / trainer.role)
        self._writing, self._metrics = (progress, trainers, recorder), {}

    def discard_partial(self) -> None:
        for leftover in (self._run / "checkpoints").glob("step_*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)  # a rank that is being stopped may still write

    def note_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._writing and self._writing[0].step == step:
            self._metrics = metrics

    def commit(self, *, wait: bool) -> None:
        """Commits the checkpoint being written; without `wait`, only if it and its step's rollouts are."""
        if self._writing is None:
            return
        progress, trainers, recorder = self._writing
        if not recorder.is_written(progress.step, wait=wait):
            return
        if not wait and not all(all(t.workers.call(TrainerWorker.is_written)) for t in trainers):
            return
        self._writing = None
        for trainer in trainers:
            trainer.workers.call(TrainerWorker.finish_save)
        folder = self._partial(progress)
        state = {
            "format_version": FORMAT_VERSION,
            "progress": progress.to_json(),
            "data": self._data,
            "metrics": self._metrics,
            "config": without_secrets(self._config).model_dump(mode="json", exclude={"cluster"}),
        }
        (folder / STATE_FILE).write_text(json.dumps(state, indent=2))
        for path in (*folder.rglob("*"), folder):
            _flush(path)
        _flush(folder.rename(folder.with_suffix("")).parent)
        self._prune()

    def _partial(self, progress: Progress) -> Path:
        return self._run / "checkpoints" / f"{step_name(progress.step)}.partial"

    def _prune(self) -> None:
        settings, committed = self._config.checkpoint, list_checkpoints(self._run)
        if settings.keep_last is None:
            return
        scores = {path: read_state(path)["metrics"].get(settings.keep_best) for path in committed}
        pick = min if str(settings.keep_best).endswith(("loss", "kl")) else max
        best = pick(
            (path for path in committed if scores[path] is not None), key=scores.__getitem__, default=None
        )
        for path in committed[: -settings.keep_last]:
            if path != best:
                shutil.rmtree(path.rename(path.with_suffix(".partial")))  # never a half-deleted checkpoint


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
