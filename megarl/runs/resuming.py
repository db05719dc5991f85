"""Finds where a run starts: from scratch, from its own newest checkpoint, or as a fork.

A *fork* continues from another run's checkpoint (`run.start_from`), in a folder of its own.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from megarl.config import Config
from megarl.config.comparing import Change, check_resumable, completed_from, is_another_task, with_defaults_of
from megarl.config.schema.tasks import task_prefix
from megarl.data import Prompt
from megarl.errors import InputError
from megarl.runs.checkpoints import (
    PARTIAL,
    STATE_FILE,
    Progress,
    checkpoints_by_step,
    read_progress,
    read_state,
)
from megarl.runs.provenance import VERSION, Provenance, describe_changes, read_provenance
from megarl.utils.files import write_atomically

type Fingerprint = str | Mapping[str, str]  # a hash of the training data, or one for each task

_FORK_FILE = "fork.json"
_STARTS_FILE = "starts.jsonl"


@dataclass(frozen=True)
class StartPoint:
    """Where a run starts, and what has changed since that checkpoint. The defaults are a fresh start."""

    provenance: Provenance
    data: Fingerprint  # also of the tasks that have trained, and whose weight is now 0
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None
    is_fork: bool = False
    changes: list[Change] = field(default_factory=list)
    previous_config: Config | None = None  # the checkpoint's config, if any setting has changed
    other_changes: list[str] = field(default_factory=list)  # of the provenance, and of a fork's data

    @property
    def all_changes(self) -> list[str]:
        return [*map(str, self.changes), *self.other_changes]

    def describe(self) -> list[str]:
        step = self.progress.step
        if self.checkpoint is None:
            return []
        run = self.checkpoint.parents[1]
        opening = f"{'forking' if self.is_fork else 'continuing'} {run} after step {step}"
        return [opening, *(f"from step {step + 1}, {change}" for change in self.all_changes)]


def find_start(config: Config, run: Path, data: Fingerprint, validation: Sequence[Prompt] = ()) -> StartPoint:
    """Raises an InputError if the checkpoint cannot be resumed with this config or these training data."""
    provenance = read_provenance(config, validation)
    checkpoint = find_checkpoint(config, run)
    if checkpoint is None:
        return StartPoint(provenance, data)
    state = read_state(checkpoint)
    is_fork = not checkpoints_by_step(run)
    progress = read_progress(checkpoint)
    before = Config.model_validate(state["config"])
    source = config.run.start_from
    if not is_fork and source not in (None, before.run.start_from):
        raise InputError(
            f"run.start_from: {run} has checkpoints, and did not start from {source}; "
            "unset the key to resume from those checkpoints, or choose another run.dir"
        )
    changes = check_resumable(config, state["config"], checkpoint, fork=is_fork)
    stored, given = _by_task(state["data"]), _by_task(data)
    changed = {task for task in stored.keys() & given.keys() if stored[task] != given[task]}
    if changed and not is_fork:
        raise InputError(
            f"{_data_keys(config, changed)}: the data differ from those that {checkpoint} was trained on; "
            "restore them, or fork the run with run.start_from and another run.dir"
        )
    # A task whose weight is 0 is not read, and keeps its place until it trains again.
    candidates = [task for task in stored if task in given or task in config.tasks]
    if is_fork:
        changed |= {task for task in candidates if is_another_task(before, config, task)}
    continued = set(candidates) - changed
    if is_fork and config.run.epochs and continued != stored.keys() | given.keys():
        raise InputError("run.epochs: counts from step 0, so a fork onto other data must set run.steps")
    positions = {task: position for task, position in progress.positions.items() if task in continued}
    progress = replace(progress, positions=positions)
    if not isinstance(data, str):
        data = {task: stored[task] for task in sorted(continued)} | given
    if is_fork and progress.step >= config.run.steps:
        length = "run.epochs" if config.run.epochs else "run.steps"
        raise InputError(f"{length}: a fork continues from step {progress.step} of its source, so raise this")
    other_changes = list(describe_changes(state.get("provenance", {}), provenance))
    if starting := given.keys() - continued:
        other_changes.append(f"{_data_keys(config, starting)}: is read from its beginning")
    previous_config = completed_from(before, config) if changes else None
    return StartPoint(
        provenance, data, progress, checkpoint, is_fork, changes, previous_config, other_changes
    )


def find_checkpoint(config: Config, run: Path) -> Path | None:
    """Returns the run's newest checkpoint, or if it has none, the one that it forks."""
    if checkpoints := checkpoints_by_step(run):
        return checkpoints[max(checkpoints)]
    return _checkpoint_to_fork(Path(config.run.start_from), run) if config.run.start_from else None


def record_fork_step(config: Config, checkpoint: Path | None) -> None:
    """Stores which step a fork starts from, so that a restart uses it even if the source trains on."""
    run = Path(str(config.run.dir))
    if checkpoint and not checkpoints_by_step(run):
        fork_record = {
            "start_from": config.run.start_from,
            "step": read_state(checkpoint)["progress"]["step"],
        }
        run.mkdir(parents=True, exist_ok=True)
        write_atomically(run / _FORK_FILE, json.dumps(fork_record).encode())


def record_start(run: Path, start: StartPoint) -> None:
    line = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "megarl": start.provenance[VERSION],
        "after_step": start.progress.step,
        "checkpoint": start.checkpoint and str(start.checkpoint),
        "changes": start.all_changes,
    }
    path = run / _STARTS_FILE
    write_atomically(path, (path.read_bytes() if path.exists() else b"") + f"{json.dumps(line)}\n".encode())


def with_stored_defaults(config: Config, run: Path) -> Config:
    """Returns the config with the defaults that the checkpoint's release had, so the data are read alike."""
    checkpoint = find_checkpoint(config, run)
    if checkpoint is None:
        return config
    return with_defaults_of(Config.model_validate(read_state(checkpoint)["config"]), config)


def _checkpoint_to_fork(source: Path, run: Path) -> Path:
    if (source / STATE_FILE).is_file() and not source.name.endswith(PARTIAL):
        return source
    if source.resolve() == run.resolve():
        raise InputError("run.start_from: is run.dir itself; a fork needs its own folder")
    if not (committed := checkpoints_by_step(source)):
        raise InputError(f"run.start_from: {source} is neither a checkpoint nor a run folder with one")
    fork_record = json.loads((run / _FORK_FILE).read_bytes()) if (run / _FORK_FILE).exists() else {}
    step = fork_record["step"] if fork_record.get("start_from") == str(source) else max(committed)
    if step not in committed:
        raise InputError(
            f"run.start_from: {run} forked step {step} of {source}, which no longer has that checkpoint; "
            f"name another, such as {committed[max(committed)]}"
        )
    return committed[step]


def _by_task(data: Fingerprint) -> dict[str, str]:
    return {"": data} if isinstance(data, str) else dict(data)


def _data_keys(config: Config, tasks: set[str]) -> str:
    if config.rollout.from_file:
        return "rollout.from_file"
    return ", ".join(f"{task_prefix(task)}data.train" for task in sorted(tasks))
