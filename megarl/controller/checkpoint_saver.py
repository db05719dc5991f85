"""Saves checkpoints in the background, while training goes on.

The ranks write into a folder marked as partial. Once all have finished, the controller commits the
checkpoint by renaming that folder, so a resume never finds half of one.
"""

import json
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.secrets import without_secrets
from megarl.controller.sources import Inputs
from megarl.controller.trainer_group import TrainerGroup
from megarl.models.model_folder import SMALL_FILES
from megarl.runs import checkpoints
from megarl.runs.checkpoints import MODEL_FILES, PARTIAL, STATE_FILE, Progress
from megarl.runs.resuming import StartPoint
from megarl.utils.files import step_name, write_atomically
from megarl.workers.trainer_worker import TrainerWorker

_STALL_SECONDS = 30  # a save whose files have not grown for so long will not finish


class CheckpointSaver:
    def __init__(
        self, config: Config, inputs: Inputs, start: StartPoint, trainers: Sequence[TrainerGroup]
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._start = start
        self._trainers = trainers
        self._folder = Path(str(config.run.dir), "checkpoints")
        self._in_flight: Path | None = None

    def begin(self, progress: Progress, metrics: Mapping[str, float]) -> None:
        """Returns once the ranks have copied their state to host memory. The last save must be committed."""
        save = self._folder / f"{step_name(progress.step)}{PARTIAL}"
        shutil.rmtree(save, ignore_errors=True)  # an earlier attempt may have left one
        for name in (MODEL_FILES, *(trainer.role for trainer in self._trainers)):
            (save / name).mkdir(parents=True)
        for file in (file for pattern in SMALL_FILES for file in self._inputs.model.files.glob(pattern)):
            shutil.copyfile(file, save / MODEL_FILES / file.name)
        state = {
            "format_version": checkpoints.FORMAT_VERSION,
            "progress": progress.to_json(),
            "data": self._start.data,
            "provenance": self._start.provenance,
            "config": without_secrets(self._config).model_dump(mode="json", exclude={"cluster"}),
        }
        checkpoints.write_histories(save, progress)
        _write_state(save, state, metrics)
        for trainer in self._trainers:
            trainer.workers.call(TrainerWorker.begin_save, save / trainer.role)
        self._in_flight = save

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds them to that step's checkpoint, if there is one. A step is validated after it is saved."""
        for folder in (self._folder / f"{step_name(step)}{suffix}" for suffix in ("", PARTIAL)):
            if (folder / STATE_FILE).is_file():
                _write_state(folder, checkpoints.read_state(folder), metrics)

    def commit(self, *, wait: bool) -> None:
        """Commits the save that is in flight; without `wait`, only if the ranks have finished it."""
        if self._in_flight is None:
            return
        if not wait and not all(all(t.workers.call(TrainerWorker.is_written)) for t in self._trainers):
            return
        for trainer in self._trainers:
            trainer.workers.call(TrainerWorker.finish_save)
        checkpoints.commit(self._in_flight)
        self._in_flight = None

    def wait_while_ranks_write(self) -> None:
        """Waits by watching the files. After an error in a collective, ranks write but cannot answer."""
        size, grown_at = -1, time.monotonic()
        while self._in_flight and not checkpoints.is_finished(self._in_flight):
            with suppress(FileNotFoundError):  # torch renames a file as it finishes
                if (now := sum(path.stat().st_size for path in self._in_flight.rglob("*"))) > size:
                    size, grown_at = now, time.monotonic()
            if time.monotonic() - grown_at > _STALL_SECONDS:
                return
            time.sleep(_STALL_SECONDS / 100)


def _write_state(checkpoint: Path, state: dict[str, Any], metrics: Mapping[str, float]) -> None:
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    state = state | {"metrics": state.get("metrics", {}) | finite}
    write_atomically(checkpoint / STATE_FILE, json.dumps(state, indent=2).encode())
