"""Reads the settings that were in effect at each step of a run, which a resume may have changed.

The run's `config.yaml` has the latest. Earlier ones are in `settings/until_step_N.yaml`.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megarl.config import Config
from megarl.config.comparing import Change, changes_between
from megarl.config.loading import build_config, read_tree
from megarl.utils.files import by_step, step_name


@dataclass(frozen=True)
class ConfigHistory:
    configs: list[Config]  # oldest first
    last_steps: list[int]  # the last step under each config, except the newest

    @property
    def latest(self) -> Config:
        return self.configs[-1]

    def at(self, step: float) -> Config:
        """Returns the config that was in effect at that step."""
        return self.configs[sum(last < step for last in self.last_steps)]

    @property
    def changes(self) -> dict[int, list[Change]]:
        """The changes of each resume, by the first step to which they applied."""
        pairs = zip(self.last_steps, itertools.pairwise(self.configs), strict=True)
        return {last + 1: changes_between(before, after) for last, (before, after) in pairs}


def read_history(run: Path | None, overrides: Sequence[str] = ()) -> ConfigHistory:
    """Applies the overrides to every config. Without a run, the only config is the default one."""
    earlier = earlier_settings(run) if run else {}
    trees = [read_tree(file, _without_other_tasks(overrides, file)) for file in earlier.values()]
    trees.append(read_tree(run / "config.yaml" if run else None, overrides))
    return ConfigHistory([build_config(tree, read_only=True) for tree in trees], list(earlier))


def earlier_settings(run: Path) -> dict[int, Path]:
    """Returns the files of replaced settings, oldest first, by the last step to which each applied."""
    return by_step(run / "settings", ".yaml", prefix="until_")


def settings_file(run: Path, last_step: int) -> Path:
    return run / "settings" / f"until_{step_name(last_step)}.yaml"


def _without_other_tasks(overrides: Sequence[str], file: Path) -> list[str]:
    """Leaves out the overrides of tasks that these settings lack, as those of a fork's source may."""
    return [
        override
        for override in overrides
        if not (task := re.match(r"\+*tasks\.([^.=]+)", override))
        or task[1] in read_tree(file).get("tasks", {})
    ]
