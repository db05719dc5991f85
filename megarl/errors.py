"""The two ways in which a command fails."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input or config. The message names the key, or the file and line; the exit status is 2."""


class RunError(RuntimeError):
    """A run that cannot go on. The message names what failed; the exit status is 1."""


class WorkerLost(RunError):
    """A process died or hung. Unlike a mistake in the code, that need not happen again after a restart."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
