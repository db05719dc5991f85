"""Counts masked samples and wasted tokens, by the prompts' difficulty and by task.

This shows whether a mask hits some prompts more than others. Overlong filtering, for example, may take
mostly the hard ones out of training. A token is *wasted* if it was sampled but gave no gradient, because its
sample was masked or had an advantage of 0. A group is *without signal* if all its tokens were wasted.
"""

import enum
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from megarl.analysis.samples import DIFFICULTY_KEY, SampleSummary, StatedDifficulty
from megarl.errors import InputError

# If difficulty has more distinct numbers than this, they are shown in `_NUM_RANGES` ranges.
_MAX_NUMERIC_LEVELS = 12
_NUM_RANGES = 8
# A reward that equals its group's mean may leave an advantage of this size, from rounding.
_ZERO_ADVANTAGE = 1e-12
# The words with which data sets state a difficulty, from the easiest.
_DIFFICULTY_WORDS = (
    "trivial",
    "very easy",
    "easy",
    "introductory",
    "low",
    "medium",
    "intermediate",
    "interview",
    "medium hard",
    "hard",
    "high",
    "competition",
    "very hard",
)


class MeasuredDifficulty(enum.Enum):
    """If the data do not state a prompt's difficulty, the share of right samples in its group stands in."""

    ALL_RIGHT = "all right"
    MOST_RIGHT = "over half right"
    SOME_RIGHT = "up to half right"
    NONE_RIGHT = "none right"
    UNKNOWN = "unknown"


type DifficultyLevel = StatedDifficulty | MeasuredDifficulty

# The shares that tables and charts show, each as the names of its numerator and denominator in the counts.
SHARES = {
    "share masked": ("masked", "samples"),
    "groups without signal": ("groups_without_signal", "groups"),
    "tokens without gradient": ("wasted_tokens", "tokens"),
}


class MaskStatistics:
    """Adds up the counts of any number of steps. It keeps no samples, so a long run fits in memory."""

    def __init__(self) -> None:
        self.by_level: dict[DifficultyLevel, Counter[str]] = defaultdict(Counter)
        self.by_task: dict[str, Counter[str]] = defaultdict(Counter)

    def add_step(self, samples: list[SampleSummary], level_of_group: dict[int, DifficultyLevel]) -> None:
        for group, members in _by_group(samples).items():
            counts = _count_group(members)
            self.by_level[level_of_group[group]].update(counts)
            if task := members[0].task:
                self.by_task[task].update(counts)

    def summary(self, names: dict[DifficultyLevel, str]) -> dict[str, dict[str, dict[str, Any]]]:
        """Returns the counts by difficulty and by task. Levels that share a name, as in a range, add up."""
        by_name: dict[str, Counter[str]] = defaultdict(Counter)
        for level, name in names.items():
            if level in self.by_level:
                by_name[name].update(self.by_level[level])
        return {
            "difficulty": {name: dict(counts) for name, counts in by_name.items()},
            "task": {task: dict(self.by_task[task]) for task in sorted(self.by_task)},
        }


def difficulty_by_group(samples: list[SampleSummary]) -> dict[int, DifficultyLevel]:
    """Returns each group's stated difficulty, or else its measured one."""
    return {
        group: _measure_difficulty(members) if members[0].difficulty is None else members[0].difficulty
        for group, members in _by_group(samples).items()
    }


def level_names(levels: Collection[DifficultyLevel]) -> dict[DifficultyLevel, str]:
    """Names the levels, in the order in which they are shown: numbers, texts, then measured levels."""
    names: dict[DifficultyLevel, str] = {}
    numbers = sorted({level for level in levels if isinstance(level, float)})
    if len(numbers) > _MAX_NUMERIC_LEVELS:
        ranges = [part.tolist() for part in np.array_split(numbers, _NUM_RANGES)]
    else:
        ranges = [[number] for number in numbers]
    for members in ranges:
        name = f"{members[0]:g} to {members[-1]:g}" if len(members) > 1 else f"{members[0]:g}"
        names.update(dict.fromkeys(members, name))
    texts = sorted({level for level in levels if isinstance(level, str)}, key=_difficulty_order)
    names.update({text: text for text in texts})
    names.update({level: level.value for level in MeasuredDifficulty if level in levels})
    return names


def check_difficulty_key(key: str, levels: Iterable[DifficultyLevel]) -> None:
    """Refuses a `--difficulty` that names a column which no sample has."""
    if key != DIFFICULTY_KEY and all(isinstance(level, MeasuredDifficulty) for level in levels):
        raise InputError(
            f"--difficulty: no sample has {key} in its extra_info. Name a column of the prompt data, "
            "or leave the option out"
        )


def _by_group(samples: list[SampleSummary]) -> dict[int, list[SampleSummary]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    return groups


def _count_group(group: list[SampleSummary]) -> dict[str, int]:
    masked = [sample for sample in group if sample.reasons]
    wasted = [sample for sample in group if not _has_gradient(sample)]
    return {
        "samples": len(group),
        "masked": len(masked),
        "groups": 1,
        "groups_without_signal": int(len(wasted) == len(group)),
        "tokens": sum(sample.sampled_tokens for sample in group),
        "masked_tokens": sum(sample.sampled_tokens for sample in masked),
        "wasted_tokens": sum(sample.sampled_tokens for sample in wasted),
    }


def _has_gradient(sample: SampleSummary) -> bool:
    return not sample.reasons and (sample.advantage is None or abs(sample.advantage) > _ZERO_ADVANTAGE)


def _measure_difficulty(group: list[SampleSummary]) -> MeasuredDifficulty:
    known = [sample.correct for sample in group if math.isfinite(sample.correct)]
    if not known:
        return MeasuredDifficulty.UNKNOWN
    share = statistics.fmean(known)
    if share == 1:
        return MeasuredDifficulty.ALL_RIGHT
    if share == 0:
        return MeasuredDifficulty.NONE_RIGHT
    return MeasuredDifficulty.MOST_RIGHT if share > 0.5 else MeasuredDifficulty.SOME_RIGHT


def _difficulty_order(text: str) -> tuple[int, str]:
    """Sorts `easy` before `medium` and `hard`, and `Level 2` before `Level 10`."""
    words = re.sub(r"[_-]", " ", text.lower())
    place = _DIFFICULTY_WORDS.index(words) if words in _DIFFICULTY_WORDS else len(_DIFFICULTY_WORDS)
    return place, re.sub(r"\d+", lambda number: number[0].zfill(20), text)
