"""A generated task whose right answer takes more tokens the harder it is: adding up a list."""

import random
from collections.abc import Iterator
from typing import Any

_NUMBERS = range(1, 14)
_LENGTHS = range(3, 9)
_ROWS_A_LENGTH = {"train": 8000, "validation": 24}
# How many numbers a step of a worked solution adds, and how often. Larger steps are shorter, and harder.
_STRIDES = {1: 0.6, 2: 0.25, 3: 0.15}


class RunningSums:
    def rows(self, split: str) -> Iterator[dict[str, Any]]:
        """No order of a validation list's numbers is trained on. Short training lists repeat."""
        held_out = {frozenset(numbers) for numbers in _lists("validation", set())}
        rng = random.Random(f"solutions {split}")
        for numbers in _lists(split, held_out if split == "train" else set()):
            yield {
                "prompt": f"{_sum_text(numbers)} = ?",
                "answer": str(sum(numbers)),
                "solution": _worked(numbers, rng),
                "difficulty": len(numbers),
            }


def _lists(split: str, left_out: set[frozenset[int]]) -> Iterator[list[int]]:
    """The lengths take turns. No number stands twice in a list, so a small model can keep its place."""
    rng = random.Random(split)
    for length in [*_LENGTHS] * _ROWS_A_LENGTH[split]:
        numbers = rng.sample(_NUMBERS, length)
        while frozenset(numbers) in left_out:
            numbers = rng.sample(_NUMBERS, length)
        yield numbers


def _worked(numbers: list[int], rng: random.Random) -> str:
    total, left, steps = numbers[0], numbers[1:], []
    while left:
        [stride] = rng.choices(list(_STRIDES), list(_STRIDES.values()))
        terms, left = [total, *left[:stride]], left[stride:]
        total = sum(terms)
        steps.append(f"{_sum_text(terms)} = {total}")
    return " so ".join(steps)


def _sum_text(numbers: list[int]) -> str:
    return " + ".join(map(str, numbers))
