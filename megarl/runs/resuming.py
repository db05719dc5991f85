"""Where a run starts: after its own newest checkpoint, after another run's, or afresh."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from megarl.config import Config
from megarl.config.comparing import Change, check_resumable, completed_from, with_defaults_of
from megarl.data import Prompt
from megarl.errors import InputError
from megarl.runs.checkpoints import PARTIAL, STATE_FILE, Progress, checkpoints_by_step, read_state
from megarl.runs.provenance import VERSION, Provenance, describe_changes, read_provenance
from megarl.utils.files import write_atomically

type Fingerprint = str | Mapping[str, str]

_FORK_FILE, _STARTS_FILE = "fork.json", "starts.jsonl"


@dataclass(frozen=True)
class Start:
    provenance: Provenance
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None
    is_fork: bool = False
    changes: list[Change] = field(default_factory=list)
    replaced: Config | None = None  # the checkpoint's settings, if there are changes
    other_changes: list[str] = field(default_factory=list)  # those that the config does not show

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


def find_start(config: Config, run: Path, data: Fingerprint, validation: Sequence[Prompt] = ()) -> Start:
    """Refuses a config or training data that contradict the checkpoint."""
    provenance, checkpoint = read_provenance(config, validation), find_checkpoint(config, run)
    if checkpoint is None:
        return Start(provenance)
    state, is_fork = read_state(checkpoint), not checkpoints_by_step(run)
    progress, before = Progress.from_json(state["progress"]), Config.model_validate(state["config"])
    source = config.run.start_from
    if not is_fork and source not in (None, before.run.start_from):
        raise InputError(
            f"run.start_from: {run} has checkpoints, and did not start from {source}; "
            "unset it to go on from them, or choose another run.dir"
        )
    changes = check_resumable(config, state["config"], checkpoint, fork=is_fork)
    if state["data"] != data:
        key = _key_of_changed_data(config, state["data"], data)
        raise InputError(f"{key}: the data differ from those that {checkpoint} was trained on")
    if is_fork and progress.step >= config.run.steps:
        length = "run.epochs" if config.run.epochs else "run.steps"
        raise InputError(f"{length}: a fork goes on counting after step {progress.step}; raise it")
    other_changes = list(describe_changes(state.get("provenance", {}), provenance))
    replaced = completed_from(before, config) if changes else None
    return Start(provenance, progress, checkpoint, is_fork, changes, replaced, other_changes)


def find_checkpoint(config: Config, run: Path) -> Path | None:
    """The run's own newest, or else the one that it forks."""
    if own := checkpoints_by_step(run):
        return own[max(own)]
    return _fork_point(Path(config.run.start_from), run) if config.run.start_from else None


def pin_fork(config: Config, checkpoint: Path | None) -> None:
    """Has every later start fork the step that this one does, even if the source trains on."""
    run = Path(str(config.run.dir))
    if checkpoint and not checkpoints_by_step(run):
        pin = {"start_from": config.run.start_from, "step": read_state(checkpoint)["progress"]["step"]}
        run.mkdir(parents=True, exist_ok=True)
        write_atomically(run / _FORK_FILE, json.dumps(pin).encode())


def record_start(run: Path, start: Start) -> None:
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


def _fork_point(source: Path, run: Path) -> Path:
    if (source / STATE_FILE).is_file() and not source.name.endswith(PARTIAL):
        return source
    if source.resolve() == run.resolve():
        raise InputError("run.start_from: is run.dir itself; a fork needs a folder of its own")
    if not (committed := checkpoints_by_step(source)):
        raise InputError(f"run.start_from: {source} is no checkpoint, and no run folder that has one")
    pin = json.loads((run / _FORK_FILE).read_bytes()) if (run / _FORK_FILE).exists() else {}
    step = pin["step"] if pin.get("start_from") == str(source) else max(committed)
    if step not in committed:
        raise InputError(
            f"run.start_from: {run} forked step {step} of {source}, which no longer has that checkpoint; "
            f"name another, such as {committed[max(committed)]}"
        )
    return committed[step]


def _key_of_changed_data(config: Config, before: Fingerprint, now: Fingerprint) -> str:
    if config.rollout.from_file:
        return "rollout.from_file"
    if isinstance(before, str) or isinstance(now, str):
        return "data.train"
    return ", ".join(f"tasks.{task}.data.train" for task in now if now[task] != before[task])
