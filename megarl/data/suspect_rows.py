"""Reports suspect rows: those that can be read, but would not train as their author meant.

Under `data.strict` they are refused, and otherwise they draw a warning. `row_checks.py` finds them.
"""

import logging
import reprlib
from collections import Counter, defaultdict
from dataclasses import dataclass

from megarl.data.formats.rows import Location
from megarl.errors import InputError

_LISTED_ROWS = 6

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowProblem:
    """Why a row is suspect. The message reads "VALUE CAUSE; FIX"."""

    value: object
    cause: str
    fix: str
    is_harmful: bool = True  # False if the user's reward function may cope with it; then it is only a warning


def refuse_if_strict(problem: str, *, strict: bool) -> None:
    if strict:
        raise InputError(f"{problem}. To use such rows as they stand, set data.strict=false")
    log.warning("%s", problem)


class SuspectRows:
    """Collects the problems of one source, so that one message can list all rows with the same cause."""

    def __init__(self, source: str) -> None:
        self._source = source
        # All three are keyed by cause.
        self._first: dict[str, RowProblem] = {}
        self._locations: dict[str, list[Location]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def add(self, location: Location, problem: RowProblem) -> None:
        self._first.setdefault(problem.cause, problem)
        locations = self._locations[problem.cause]
        if locations[-1:] != [location]:
            self._counts[problem.cause] += 1
            # Keep the rows to list, and also the latest, so that a row with the problem twice counts once.
            locations[_LISTED_ROWS:] = [location]

    def report(self, *, strict: bool) -> None:
        for cause, problem in self._first.items():
            first, *others = self._locations[cause][:_LISTED_ROWS]
            message = f"{self._source}, {first}: {reprlib.repr(problem.value)} {cause}"
            if others:
                count = self._counts[cause]
                listed = ", ".join(str(other.number) for other in others)
                if count > _LISTED_ROWS:
                    listed += ", ..."
                message += f" (also {first.unit} {listed}; {count:,} in all)"
            refuse_if_strict(f"{message}; {problem.fix}", strict=strict and problem.is_harmful)
