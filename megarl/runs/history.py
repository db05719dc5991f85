"""The settings that held at each step of a run.

The run's `config.yaml` has the latest. Those that a resume replaced are in `settings/until_step_N.yaml`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megarl.config.comparing import Change, changes_between
from megarl.config.loading import build_config, read_tree
from megarl.config.schema import Config
from megarl.utils.files import by_step, step_name


@dataclass(frozen=True)
class History:
    configs: list[Config]  # oldest first
    last_steps: list[int]  # of each but the newest

    @property
    def latest(self) -> Config:
        return self.configs[-1]

    def place(self, step: float) -> int:
        """Which of the configs held at that step."""
        return sum(last < step for last in self.last_steps)

    def at(self, step: float) -> Config:
        return self.configs[self.place(step)]

    @property
    def changes(self) -> dict[int, list[Change]]:
        """By the first step for which they held."""
        pairs = zip(self.last_steps, itertools.pairwise(self.configs), strict=True)
        return {last + 1: changes_between(before, after) for last, (before, after) in pairs}


def read_history(run: Path | None, overrides: Sequence[str] = ()) -> History:
    """With the overrides over every step's settings. Without a run, it has only the defaults."""
    earlier = earlier_settings(run) if run else {}
    files = [*earlier.values(), run / "config.yaml" if run else None]
    return History(
        [build_config(read_tree(file, overrides), read_only=True) for file in files], list(earlier)
    )


def earlier_settings(run: Path) -> dict[int, Path]:
    """By their last step, in order."""
    return by_step(run / "settings", ".yaml", prefix="until_")


def settings_file(run: Path, last_step: int) -> Path:
    return run / "settings" / f"until_{step_name(last_step)}.yaml"
