"""What the masks hide: whose samples are masked, which groups teach nothing, and what that cost."""

import enum
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from megarl.analysis.samples import DIFFICULTY_KEY, Difficulty, Sample
from megarl.errors import InputError

_MOST_LEVELS = 12  # more numbers than this are put into ranges
_RANGES = 8
_ROUNDING = 1e-12  # the distance from a mean that equals the reward


class Measured(enum.Enum):
    """A prompt's difficulty where its data state none: how many of its group's samples were right."""

    ALL = "all right"
    MOST = "over half right"
    SOME = "up to half right"
    NONE = "none right"
    UNKNOWN = "unknown"


type Level = Difficulty | Measured


class Hidden:
    """Adds up steps. Its size grows with the number of levels and tasks alone."""

    def __init__(self) -> None:
        self.by_level: dict[Level, Counter[str]] = defaultdict(Counter)
        self.by_task: dict[str, Counter[str]] = defaultdict(Counter)

    def add(self, samples: list[Sample], levels: dict[int, Level]) -> None:
        """One step's samples, and their groups' levels."""
        for group, members in _groups(samples).items():
            counts = _count(members)
            self.by_level[levels[group]].update(counts)
            if task := members[0].task:
                self.by_task[task].update(counts)

    def summary(self, names: dict[Level, str]) -> dict[str, dict[str, dict[str, Any]]]:
        """Levels with the same name are added up."""
        by_name: dict[str, Counter[str]] = defaultdict(Counter)
        for level, name in names.items():
            if level in self.by_level:
                by_name[name].update(self.by_level[level])
        return {
            "difficulty": {name: dict(counts) for name, counts in by_name.items()},
            "task": {task: dict(self.by_task[task]) for task in sorted(self.by_task)},
        }


def group_levels(samples: list[Sample]) -> dict[int, Level]:
    return {
        group: _measure(members) if members[0].difficulty is None else members[0].difficulty
        for group, members in _groups(samples).items()
    }


def level_names(levels: Collection[Level]) -> dict[Level, str]:
    """In order: numbers, texts, and then the measured levels from easy to hard."""
    numbers = sorted({level for level in levels if isinstance(level, float)})
    ranges = np.array_split(numbers, _RANGES) if len(numbers) > _MOST_LEVELS else [[n] for n in numbers]
    names: dict[Level, str] = {
        float(number): f"{own[0]:g}" + (f" to {own[-1]:g}" if len(own) > 1 else "")
        for own in ranges
        for number in own
    }
    texts = sorted({level for level in levels if isinstance(level, str)}, key=_natural_order)
    names.update({text: text for text in texts})
    names.update({level: level.value for level in Measured if level in levels})
    return names


def check_difficulty_key(key: str, levels: Iterable[Level]) -> None:
    if key != DIFFICULTY_KEY and all(isinstance(level, Measured) for level in levels):
        raise InputError(f"--difficulty: no sample has {key} in its extra_info")


def _groups(samples: list[Sample]) -> dict[int, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return groups


def _count(group: list[Sample]) -> dict[str, int]:
    idle = [sample for sample in group if not _teaches(sample)]
    return {
        "samples": len(group),
        "masked": sum(bool(sample.reasons) for sample in group),
        "groups": 1,
        "groups_without_signal": int(len(idle) == len(group)),
        "tokens": sum(sample.sampled_tokens for sample in group),
        "masked_tokens": sum(sample.sampled_tokens for sample in group if sample.reasons),
        "wasted_tokens": sum(sample.sampled_tokens for sample in idle),
    }


def _teaches(sample: Sample) -> bool:
    return not sample.reasons and (sample.advantage is None or abs(sample.advantage) > _ROUNDING)


def _measure(group: list[Sample]) -> Measured:
    graded = [sample.passed for sample in group if math.isfinite(sample.passed)]
    if not graded:
        return Measured.UNKNOWN
    share = statistics.fmean(graded)
    if share in (0, 1):
        return Measured.ALL if share else Measured.NONE
    return Measured.MOST if share > 0.5 else Measured.SOME


def _natural_order(text: str) -> str:
    """`Level 2` before `Level 10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), text)
