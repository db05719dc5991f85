"""Generated tasks, which need no download."""

import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from megarl.data.running_sums import RunningSums


@dataclass(frozen=True)
class Task:
    question: str
    operands: range
    solve: Callable[[int, int], int]
    held_out_pairs: int

    def rows(self, split: str) -> Iterator[dict[str, str]]:
        """Both orders of a pair fall on one side, so that validation cannot be answered by symmetry."""
        pairs = sorted(itertools.product(self.operands, repeat=2), key=_scramble)
        held_out = [(a, b) for a, b in pairs if a < b][: self.held_out_pairs]
        for a, b in pairs:
            if ((min(a, b), max(a, b)) in held_out) == (split == "validation"):
                yield {"prompt": self.question.format(a=a, b=b), "answer": str(self.solve(a, b))}


def _scramble(pair: tuple[int, ...]) -> bytes:
    """A sort key that looks random and is the same on every Python."""
    return hashlib.sha256(bytes(pair)).digest()


SPLITS = ("train", "validation")
TASKS: dict[str, Task | RunningSums] = {
    "arithmetic": Task("What is {a} + {b}? Answer briefly.", range(1, 10), operator.add, 10),
    "products": Task("What is {a} * {b}?", range(12, 100), operator.mul, 32),
    "sums": RunningSums(),
}
