"""Groups runs that differ in their seed, and in nothing else."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.analysis.finding_runs import runs_in
from megarl.analysis.mask_statistics import Level, check_difficulty_key
from megarl.analysis.report.run_summary import Run, read_run
from megarl.config import Config
from megarl.config.comparing import changes_between
from megarl.runs.history import ConfigHistory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arm:
    name: str
    runs: dict[str, Run]  # by name

    @property
    def history(self) -> ConfigHistory | None:
        return next(iter(self.runs.values())).history

    @cached_property
    def changes(self) -> dict[int, str]:
        """In words, by the first step for which they held."""
        changes = self.history.changes if self.history else {}
        return {first: f"from step {first}, {'; '.join(map(str, own))}" for first, own in changes.items()}


def read_arms(paths: Sequence[Path], sample_bytes: int, difficulty_key: str) -> list[Arm]:
    found = list(dict.fromkeys(run.resolve() for path in paths for run in runs_in(path)))
    root = Path(os.path.commonpath([path.parent for path in found]))
    runs = [read_run(path, sample_bytes // len(found), difficulty_key) for path in found]
    if started := [run for run in runs if run.metrics or run.lengths]:
        for path in sorted(set(found) - {run.path for run in started}):
            log.warning("%s has ended no step, and is left out", path)
        runs = started
    check_difficulty_key(difficulty_key, levels_of(runs))

    by_settings = defaultdict(list)
    for run in runs:
        by_settings[_settings(run)].append(run)
    groups = [group for alike in by_settings.values() for group in _split_unless_seeds_differ(alike)]
    names = [_name({_folder(run) for run in group}, root) for group in groups]
    uses = Counter(names)
    return [
        Arm(
            name if uses[name] == 1 else _name({run.path for run in group}, root),
            {str(run.path.relative_to(root)): run for run in group},
        )
        for name, group in zip(names, groups, strict=True)
    ]


def levels_of(runs: Sequence[Run]) -> set[Level]:
    stated = {s.difficulty for run in runs for s in run.last_validation if s.difficulty is not None}
    return {level for run in runs for level in run.hidden.by_level}.union(stated)


def _split_unless_seeds_differ(runs: list[Run]) -> list[list[Run]]:
    """Two runs with one seed are copies, or differ in something that is not stored, such as their code."""
    seeds = Counter(run.history.latest.run.seed for run in runs if run.history)
    repeated = [run for run in runs if run.history and seeds[run.history.latest.run.seed] > 1]
    if not repeated:
        return [runs]
    paths = ", ".join(str(run.path) for run in repeated)
    log.warning("%s repeat a run.seed, so the runs with their settings are shown one by one", paths)
    return [[run] for run in runs]


def _folder(run: Run) -> Path:
    """A sweep's seeds go by the name of the folder that they share."""
    return run.path.parent if run.path.name.startswith("seed-") else run.path


def _name(folders: set[Path], root: Path) -> str:
    return ", ".join(sorted(str(f.relative_to(root)) if f != root else f.name for f in folders))


def _settings(run: Run) -> str:
    """What the seeds of one arm have in common."""
    history = run.history
    if history is None or history.latest.model.path is None:
        return str(run.path)
    if _folder(run) == run.path:
        left_out: dict[str, Any] = {"run": True, "cluster": True, "rollout": {"urls"}}
        settings = [config.model_dump_json(exclude=left_out) for config in history.configs]
        return repr((history.last_steps, settings))
    # A sweep lets its later seeds run on another layout.
    changes = [change for config in history.configs for change in changes_between(Config(), config)]
    learnt_under = [str(c) for c in changes if c.affects_training and c.key != "run.seed"]
    return repr((_folder(run), learnt_under))
