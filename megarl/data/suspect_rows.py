"""Rows that can be read, but that would not train as their author meant.

Under `data.strict` they are refused. A few depend on what the user's own reward makes of them, and those
only draw a warning.
"""

import logging
import reprlib
from collections import Counter, defaultdict
from dataclasses import dataclass

from megarl.errors import InputError

_LISTED_ROWS = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Doubt:
    """The parts of a message. Rows with the same `cause` are reported together."""

    value: object
    cause: str
    cure: str
    is_harmful: bool = True


def refuse_if_strict(problem: str, *, strict: bool) -> None:
    if strict:
        raise InputError(f"{problem}. To use such rows as they stand, set data.strict=false")
    log.warning("%s", problem)


class Doubts:
    """Collects them over one source, so that one message can name all rows of a kind."""

    def __init__(self, source: str, unit: str) -> None:
        """`unit` is what the rows' numbers count."""
        self._source, self._unit = source, unit
        self._first: dict[str, Doubt] = {}
        self._numbers: dict[str, list[int]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def add(self, number: int, doubt: Doubt) -> None:
        self._first.setdefault(doubt.cause, doubt)
        numbers = self._numbers[doubt.cause]
        if numbers[-1:] != [number]:
            self._counts[doubt.cause] += 1
            numbers[_LISTED_ROWS:] = [number]  # the latest stays, so that a row counts once

    def report(self, *, strict: bool) -> None:
        for cause, doubt in self._first.items():
            first, *others = self._numbers[cause][:_LISTED_ROWS]
            problem = f"{self._source}, {self._unit} {first}: {reprlib.repr(doubt.value)} {cause}"
            if others:
                count = self._counts[cause]
                listed = ", ".join(map(str, others)) + (", ..." if count > _LISTED_ROWS else "")
                problem += f" (also {self._unit} {listed}; {count:,} in all)"
            refuse_if_strict(f"{problem}; {doubt.cure}", strict=strict and doubt.is_harmful)
