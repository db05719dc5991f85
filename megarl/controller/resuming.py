"""Where a run starts: after its own newest checkpoint, after another run's, or afresh."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from megarl.config import Config
from megarl.config.resume import Change, check_resumable, keep_defaults_of
from megarl.controller.checkpoints import STATE_FILE, Progress, list_checkpoints, read_state
from megarl.errors import InputError

type Fingerprint = str | Mapping[str, str]


@dataclass(frozen=True)
class Start:
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None
    is_fork: bool = False
    changes: list[Change] = field(default_factory=list)
    replaced: Config | None = None  # the checkpoint's settings, if there are changes

    def describe(self) -> list[str]:
        step = self.progress.step
        if self.checkpoint is None:
            return []
        run = self.checkpoint.parents[1]
        opening = f"{'forking' if self.is_fork else 'continuing'} {run} after step {step}"
        return [opening, *(f"from step {step + 1}, {change}" for change in self.changes)]


def find_start(config: Config, run: Path, data: Fingerprint | None) -> Start:
    """Refuses a config that contradicts the checkpoint, and likewise the data, if they are given."""
    own, source = list_checkpoints(run), config.run.start_from
    if not own and source is None:
        return Start()
    checkpoint = own[-1] if own else _fork_point(Path(str(source)), run)
    state, is_fork = read_state(checkpoint), not own
    progress, before = Progress.from_json(state["progress"]), Config.model_validate(state["config"])
    if own and source not in (None, before.run.start_from):
        raise InputError(
            f"run.start_from: {run} has checkpoints, and did not start from {source}; "
            "unset it to go on from them, or choose another run.dir"
        )
    changes = check_resumable(config, state["config"], checkpoint, fork=is_fork)
    if data is not None and state["data"] != data:
        key = _key_of_changed_data(config, state["data"], data)
        raise InputError(f"{key}: the data differ from those that {checkpoint} was trained on")
    if is_fork and progress.step >= config.run.steps:
        length = "run.epochs" if config.run.epochs else "run.steps"
        raise InputError(f"{length}: a fork goes on counting after step {progress.step}; raise it")
    return Start(progress, checkpoint, is_fork, changes, before if changes else None)


def keep_stored_defaults(config: Config, run: Path) -> None:
    """Call it before the data are read: a resumed or forked run reads them as its checkpoint did."""
    own, source = list_checkpoints(run), config.run.start_from
    if own or source:
        checkpoint = own[-1] if own else _fork_point(Path(str(source)), run)
        keep_defaults_of(Config.model_validate(read_state(checkpoint)["config"]), config)


def _fork_point(source: Path, run: Path) -> Path:
    if (source / STATE_FILE).is_file() and not source.name.endswith(".partial"):
        return source
    if source.resolve() == run.resolve():
        raise InputError("run.start_from: is run.dir itself; a fork needs a folder of its own")
    if not (committed := list_checkpoints(source)):
        raise InputError(f"run.start_from: {source} is no checkpoint, and no run folder that has one")
    return committed[-1]


def _key_of_changed_data(config: Config, before: Fingerprint, now: Fingerprint) -> str:
    if config.rollout.from_file:
        return "rollout.from_file"
    if isinstance(before, str) or isinstance(now, str):
        return "data.train"
    return ", ".join(f"tasks.{task}.data.train" for task in now if now[task] != before[task])
