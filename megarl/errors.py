"""The errors with which a command fails, and "did you mean" hints for their messages."""

import difflib
import re
from collections.abc import Iterable

from megarl.utils.credentials import redact

_CLOSE = 0.75  # one wrong letter in four
_HEAD = re.compile(r"[^./]*[./]")


class _Redacted(Exception):
    """Hides secrets in its message, which may quote settings, URLs or a worker's log."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_Redacted, ValueError):
    """Bad input or config. The message names the key, or the file and line; the exit status is 2."""


class RunError(_Redacted, RuntimeError):
    """A run that cannot go on. The message names what failed; the exit status is 1."""


class WorkerLost(RunError):
    """A process died or hung. Unlike a bug, this may not recur, so the run can try to recover."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns "; did you mean X?" for the known name nearest to `name`, or "" if none is close."""
    likeness = {other: _likeness(name.lower(), other.lower()) for other in sorted(known)}
    nearest = max(likeness, key=likeness.__getitem__, default="")
    return f"; did you mean {nearest}?" if likeness.get(nearest, 0) >= _CLOSE else ""


def _likeness(first: str, second: str) -> float:
    """Compares the names without the config sections or folders that both begin with."""
    while (head := _HEAD.match(first)) and second.startswith(head[0]):
        first, second = first[head.end() :], second[head.end() :]
    return difflib.SequenceMatcher(None, first, second).ratio()
