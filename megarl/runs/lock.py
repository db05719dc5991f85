"""The lock that keeps two controllers out of one run folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megarl.errors import InputError

_LOCK_FILE = Path("logs", "lock")


@contextmanager
def lock_run(run: Path) -> Iterator[None]:
    try:
        (run / _LOCK_FILE).parent.mkdir(parents=True, exist_ok=True)
        lock = (run / _LOCK_FILE).open("w")
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {run}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"run.dir: another run is using {run}") from None
        yield


def is_running(run: Path) -> bool:
    try:
        with (run / _LOCK_FILE).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
