"""The ways in which a command fails."""

import difflib
import re
from collections.abc import Iterable

from megarl.utils.credentials import redact

_CLOSE = 0.75  # one wrong letter in four
_HEAD = re.compile(r"[^./]*[./]")


class _Redacted(Exception):
    """Messages quote settings, URLs and workers' logs, and end up in other logs."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_Redacted, ValueError):
    """Bad input or config. The message names the key, or the file and line; the exit status is 2."""


class RunError(_Redacted, RuntimeError):
    """A run that cannot go on. The message names what failed; the exit status is 1."""


class WorkerLost(RunError):
    """A process died or hung. Unlike a mistake in the code, that need not happen again after a restart."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is close."""
    likeness = {other: _likeness(name.lower(), other.lower()) for other in sorted(known)}
    nearest = max(likeness, key=likeness.__getitem__, default="")
    return f"; did you mean {nearest}?" if likeness.get(nearest, 0) >= _CLOSE else ""


def _likeness(first: str, second: str) -> float:
    """A section or a folder that both names lie in does not make them alike."""
    while (head := _HEAD.match(first)) and second.startswith(head[0]):
        first, second = first[head.end() :], second[head.end() :]
    return difflib.SequenceMatcher(None, first, second).ratio()
