"""Groups runs into arms. An *arm* is a set of runs that differ in their seed and in nothing else."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from megarl.analysis.finding_runs import runs_in
from megarl.analysis.mask_statistics import DifficultyLevel, check_difficulty_key
from megarl.analysis.report.run_summary import RunSummary, summarize_run
from megarl.config import Config
from megarl.config.comparing import changes_between
from megarl.errors import InputError, suggest
from megarl.runs.history import ConfigHistory

log = logging.getLogger(__name__)

_MAX_PLAIN_NAME_CHARACTERS = 32


@dataclass(frozen=True)
class Arm:
    name: str
    runs: dict[str, RunSummary]  # by name

    @property
    def history(self) -> ConfigHistory | None:
        """The settings at each step, which all the arm's runs share."""
        return next(iter(self.runs.values())).history

    @cached_property
    def setting_changes(self) -> dict[int, str]:
        """Describes the settings that a resume changed, by the first step that had them."""
        by_step = self.history.changes if self.history else {}
        return {
            step: f"from step {step}, {'; '.join(map(str, changes))}" for step, changes in by_step.items()
        }


def read_arms(paths: Sequence[Path], sample_bytes: int, difficulty_key: str) -> list[Arm]:
    """Reads all runs under these paths. They share `sample_bytes` of space for their samples' texts."""
    run_paths = list(dict.fromkeys(run.resolve() for path in paths for run in runs_in(path)))
    root = Path(os.path.commonpath([path.parent for path in run_paths]))
    runs = [summarize_run(path, sample_bytes // len(run_paths), difficulty_key) for path in run_paths]
    started = [run for run in runs if run.metrics or run.length_counts]
    if started:
        for path in sorted(set(run_paths) - {run.path for run in started}):
            log.warning("%s has not finished a step, and is left out", path)
        runs = started
    check_difficulty_key(difficulty_key, difficulty_levels(runs))

    by_settings = defaultdict(list)
    for run in runs:
        by_settings[_settings_key(run)].append(run)
    groups = [group for alike in by_settings.values() for group in _split_if_seeds_repeat(alike)]
    names = [_arm_name({_arm_folder(run) for run in group}, root) for group in groups]
    arms = []
    for name, group in zip(names, groups, strict=True):
        # If one folder's runs have become several arms, each is named after its own runs.
        unique_name = name if names.count(name) == 1 else _arm_name({run.path for run in group}, root)
        arms.append(Arm(unique_name, {str(run.path.relative_to(root)): run for run in group}))
    return arms


def find_baseline(arms: list[Arm], name: str | None) -> str:
    """Returns the full name of the baseline arm. The user may give only the last part of its path."""
    names = [arm.name for arm in arms]
    if name is None or name in names:
        return name or names[0]
    matches = [known for known in names if known.endswith(f"/{name}")]
    if len(matches) != 1:
        raise InputError(
            f"--baseline: {name} does not name one arm. The arms are {'; '.join(names)}{suggest(name, names)}"
        )
    return matches[0]


def short_names(names: list[str]) -> list[str]:
    """Replaces the start and the end that long names share with an ellipsis."""
    if len(names) < 2 or max(map(len, names)) <= _MAX_PLAIN_NAME_CHARACTERS:
        return names
    # A sweep's names are cut between their settings, which may hold hyphens and underscores.
    separator = "([,/])" if all("," in name for name in names) else "([,/_-])"
    pieces = [re.split(separator, name) for name in names]
    shortest = min(map(len, pieces))
    start = end = 0  # these count pieces: a word, then its separator
    while start + 2 < shortest and len({tuple(name[: start + 2]) for name in pieces}) == 1:
        start += 2
    while start + end + 2 < shortest and len({tuple(name[-end - 2 :]) for name in pieces}) == 1:
        end += 2
    return ["…" * bool(start) + "".join(name[start : len(name) - end]) + "…" * bool(end) for name in pieces]


def difficulty_levels(runs: Sequence[RunSummary]) -> set[DifficultyLevel]:
    """Returns every level that occurs in these runs' training or last validation."""
    levels: set[DifficultyLevel] = set()
    for run in runs:
        levels.update(run.mask_statistics.by_level)
        levels.update(sample.difficulty for sample in run.last_validation if sample.difficulty is not None)
    return levels


def _split_if_seeds_repeat(runs: list[RunSummary]) -> list[list[RunSummary]]:
    """Two runs with one seed are copies, or differ in something that is not stored, such as their code."""
    seeds = Counter(run.history.latest.run.seed for run in runs if run.history)
    repeated = [run for run in runs if run.history and seeds[run.history.latest.run.seed] > 1]
    if not repeated:
        return [runs]
    log.warning(
        "%s have the same settings and repeat a run.seed, so all runs with those settings are drawn "
        "separately, and not averaged",
        ", ".join(str(run.path) for run in repeated),
    )
    return [[run] for run in runs]


def _arm_folder(run: RunSummary) -> Path:
    """Returns the folder that a sweep's run shares with its other seeds, or any other run's own folder."""
    return run.path.parent if run.path.name.startswith("seed-") else run.path


def _arm_name(folders: set[Path], root: Path) -> str:
    names = [folder.name if folder == root else str(folder.relative_to(root)) for folder in folders]
    return ", ".join(sorted(names))


def _settings_key(run: RunSummary) -> str:
    """Returns a text that is equal for the runs of one arm, and differs between arms."""
    history = run.history
    if history is None or history.latest.model.path is None:
        return str(run.path)
    if _arm_folder(run) == run.path:
        ignored: dict[str, Any] = {"run": True, "cluster": True, "rollout": {"urls"}}
        settings = [config.model_dump_json(exclude=ignored) for config in history.configs]
        return repr((history.last_steps, settings))
    # A sweep's later seeds may run with other parallelism, so only what affects training is compared.
    changes = [change for config in history.configs for change in changes_between(Config(), config)]
    settings = [str(change) for change in changes if change.affects_training and change.key != "run.seed"]
    return repr((_arm_folder(run), settings))
