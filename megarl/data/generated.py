"""The built-in generated tasks, such as `arithmetic:train`, which need no download."""

import hashlib
import itertools
import operator
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megarl.data.circles import CountingCircles

SPLITS = ("train", "validation")

# The shape of the `sums` task.
_NUMBERS = range(1, 14)
_LENGTHS = range(3, 9)
_ROWS_PER_LENGTH = {"train": 8000, "validation": 24}
# How many numbers one step of a worked solution adds, with its probability. Larger steps are harder.
_STRIDES = {1: 0.6, 2: 0.25, 3: 0.15}


@dataclass(frozen=True)
class OperandPairs:
    """Asks for the result of one operation on each pair of operands."""

    question: str
    operands: range
    solve: Callable[[int, int], int]
    held_out_pairs: int

    def rows(self, split: str) -> Iterator[dict[str, str]]:
        """Both orders of a pair are in the same split, so that validation cannot be answered by symmetry."""
        pairs = sorted(itertools.product(self.operands, repeat=2), key=_scramble)
        held_out = [(a, b) for a, b in pairs if a < b][: self.held_out_pairs]
        for a, b in pairs:
            if ((min(a, b), max(a, b)) in held_out) == (split == "validation"):
                yield {"prompt": self.question.format(a=a, b=b), "answer": str(self.solve(a, b))}


def _scramble(pair: tuple[int, ...]) -> bytes:
    """A sort key that looks random and is the same on every Python."""
    return hashlib.sha256(bytes(pair)).digest()


class RunningSums:
    """Asks for the sum of a list, so that a harder prompt needs a longer response."""

    def rows(self, split: str) -> Iterator[dict[str, Any]]:
        """No validation list is in the training split, in any order. Short training lists repeat."""
        held_out = {frozenset(numbers) for numbers in _lists("validation", set())}
        rng = random.Random(f"solutions {split}")
        for numbers in _lists(split, held_out if split == "train" else set()):
            yield {
                "prompt": f"{_sum_text(numbers)} = ?",
                "answer": str(sum(numbers)),
                "solution": _worked_solution(numbers, rng),
                "difficulty": len(numbers),
            }


def _lists(split: str, left_out: set[frozenset[int]]) -> Iterator[list[int]]:
    """Cycles through the lengths. No number is twice in a list, so a small model can keep its place."""
    rng = random.Random(split)
    for length in [*_LENGTHS] * _ROWS_PER_LENGTH[split]:
        numbers = rng.sample(_NUMBERS, length)
        while frozenset(numbers) in left_out:
            numbers = rng.sample(_NUMBERS, length)
        yield numbers


def _worked_solution(numbers: list[int], rng: random.Random) -> str:
    total, *left = numbers
    steps = []
    while left:
        [stride] = rng.choices(list(_STRIDES), list(_STRIDES.values()))
        terms = [total, *left[:stride]]
        left = left[stride:]
        total = sum(terms)
        steps.append(f"{_sum_text(terms)} = {total}")
    return " so ".join(steps)


def _sum_text(numbers: list[int]) -> str:
    return " + ".join(map(str, numbers))


GENERATED_TASKS: dict[str, OperandPairs | RunningSums | CountingCircles] = {
    "arithmetic": OperandPairs("What is {a} + {b}? Answer briefly.", range(1, 10), operator.add, 10),
    "products": OperandPairs("What is {a} * {b}?", range(12, 100), operator.mul, 32),
    "sums": RunningSums(),
    "circles": CountingCircles(),
    "circles_shuffled": CountingCircles(shuffled=True),
}
