"""A run's checkpoints on disk: finding them, reading their state, and committing them.

A checkpoint is written as `step_N.partial`, and committed by a rename. The controller writes its state
first and the ranks write their metadata last, so the folder itself shows whether the save has finished.
"""

import json
import os
import shutil
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megarl.data import Position
from megarl.data.prompt_history import PromptHistory
from megarl.errors import InputError
from megarl.runs.run_folder import is_running
from megarl.utils.files import by_step, name_file_on_error

FORMAT_VERSION = 3
MODEL_FILES = "huggingface"
STATE_FILE = "state.json"
PARTIAL = ".partial"
_RANKS_METADATA = ".metadata"  # torch writes it once every rank's file is on disk


@dataclass(frozen=True)
class Progress:
    """All that the controller needs to resume. With the seed, it determines the schedule and shuffles."""

    step: int = 0
    weight_version: int = 0
    positions: Mapping[str, Position] = field(default_factory=dict)  # how far each task's prompts are used

    def to_json(self) -> dict[str, Any]:
        """A run without tasks stores its one position at the top level, and others under `tasks`."""
        tasks = {task: _position_to_json(task, position) for task, position in self.positions.items()}
        stored = {"step": self.step, "weight_version": self.weight_version}
        if "" in tasks or not tasks:
            return stored | tasks.get("", _position_to_json("", Position()))
        return stored | {"tasks": tasks}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Progress":
        """The histories are left out. `read_progress` adds them."""
        positions = {
            task: Position(position["prompts"], tuple(position.get("pending", ())))  # new in format 3
            for task, position in _stored_tasks(stored).items()
        }
        return Progress(stored["step"], stored["weight_version"], positions)


def write_histories(save: Path, progress: Progress) -> None:
    for task, position in progress.positions.items():
        if position.history:
            with name_file_on_error(save / _history_file(task)):
                position.history.save(save / _history_file(task))


def read_progress(checkpoint: Path) -> Progress:
    stored = read_state(checkpoint)["progress"]
    progress = Progress.from_json(stored)
    positions = dict(progress.positions)
    for task, position in _stored_tasks(stored).items():
        if "history" in position:
            try:
                history = PromptHistory.load(checkpoint / position["history"])
            except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
                raise _damaged(checkpoint, error) from None
            positions[task] = replace(positions[task], history=history)
    return replace(progress, positions=positions)


def checkpoints_by_step(run: Path) -> dict[int, Path]:
    """Returns the checkpoints, oldest first, with any finished save whose controller died before commit."""
    committed = by_step(run / "checkpoints")
    finished = _finished_saves(run)
    if finished and not is_running(run):
        return committed | finished
    return committed


def read_state(checkpoint: Path) -> dict[str, Any]:
    try:
        state = json.loads((checkpoint / STATE_FILE).read_bytes())
    except (OSError, ValueError) as error:
        raise _damaged(checkpoint, error) from None
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(f"{checkpoint}: format_version {state['format_version']} needs a newer megarl")
    return state


def is_finished(save: Path) -> bool:
    """Whether the controller and all ranks of the actor and critic have written their parts."""
    roles = [folder for folder in save.glob("*/") if folder.name != MODEL_FILES]
    written = [save / STATE_FILE, *(role / _RANKS_METADATA for role in roles)]
    return bool(roles) and all(path.is_file() for path in written)


def commit(save: Path) -> None:
    for path in (*save.rglob("*"), save):
        _flush(path)
    _flush(save.rename(save.with_suffix("")).parent)


def delete(checkpoint: Path) -> None:
    """Renames the folder first, so that a kill cannot leave half of a checkpoint under its real name."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(PARTIAL)))


def clean_up_partial_saves(run: Path) -> None:
    """Commits the saves that have finished, and deletes the others. Call it only once no rank is saving."""
    for save in _finished_saves(run).values():
        commit(save)
    for leftover in by_step(run / "checkpoints", PARTIAL).values():
        shutil.rmtree(leftover, ignore_errors=True)  # a rank that is being stopped may still write


def _position_to_json(task: str, position: Position) -> dict[str, Any]:
    stored = {"prompts": position.prompts, "pending": position.pending}
    return stored | {"history": _history_file(task)} if position.history else stored


def _stored_tasks(progress: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return progress.get("tasks", {"": progress})


def _history_file(task: str) -> str:
    return f"prompts-{task}.npz" if task else "prompts.npz"


def _damaged(checkpoint: Path, error: Exception) -> InputError:
    return InputError(f"{checkpoint} is damaged ({error}); move it away to use an earlier one")


def _finished_saves(run: Path) -> dict[int, Path]:
    """Leaves out partial folders older than the newest checkpoint, which `delete` left behind."""
    newest = max(by_step(run / "checkpoints"), default=0)
    saves = by_step(run / "checkpoints", PARTIAL)
    return {step: save for step, save in saves.items() if step > newest and is_finished(save)}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
