"""The errors that a command reports to the user, and "did you mean" hints for their messages."""

import difflib
import re
from collections.abc import Iterable

from megarl.utils.credentials import redact

_MIN_SIMILARITY = 0.75  # one wrong letter in four
_FIRST_PART = re.compile(r"[^./]*[./]")  # of a dotted key or a path
_DOTTED_KEY = re.compile(r"[a-z_]+(\.[\w-]+)+")


class _RedactedError(Exception):
    """Hides secrets in its message, which may quote settings, URLs or a worker's log."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_RedactedError, ValueError):
    """Bad input or config. The exit status is 2.

    The message starts with what is at fault: a config key (`data.train: is required`), or a file and line.
    The error's `key` comes from there, so it survives being sent as text from a worker or a subprocess.
    """

    @property
    def key(self) -> str | None:
        """The dotted config key that the error is about, if any."""
        match = _DOTTED_KEY.match(str(self))
        return match[0] if match else None

    def with_key(self, key: str) -> "InputError":
        """Returns the same problem as an error about another key, for a caller that knows the key better."""
        assert self.key, "only an error about a key can be given another"
        return InputError(key + str(self).removeprefix(self.key))


class RunError(_RedactedError, RuntimeError):
    """A run cannot go on. The message names what failed, and the exit status is 1."""


class WorkerLost(RunError):
    """A process died or hung. Unlike a bug, that may not happen again, so the run restarts."""


class LossError(RunError):
    """A user's loss raised or returned nonsense. Its gradient was not applied, and the ranks are healthy."""

    after_optimizer_step = False  # whether an earlier mini-batch of the same step has changed the weights


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns "; did you mean X?" with the known name that is nearest to `name`, or "" if none is close."""
    similarity = {other: _similarity(name.lower(), other.lower()) for other in sorted(known)}
    nearest = max(similarity, key=similarity.__getitem__, default="")
    return f"; did you mean {nearest}?" if similarity.get(nearest, 0) >= _MIN_SIMILARITY else ""


def _similarity(first: str, second: str) -> float:
    """Ignores the sections or folders that both names start with, which would make any two look alike."""
    while (part := _FIRST_PART.match(first)) and second.startswith(part[0]):
        first, second = first[part.end() :], second[part.end() :]
    return difflib.SequenceMatcher(None, first, second).ratio()
