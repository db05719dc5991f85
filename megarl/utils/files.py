"""Files: writing them safely, naming them by step, and the limit on how many are open."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_OPEN_FILES = 2**20  # a container's hard limit may be a billion, and some programs close each in turn


@contextmanager
def name_file_on_error(path: Path) -> Iterator[None]:
    """A failed write, unlike a failed open, does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so that a full disk or a crash leaves the old one intact."""
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # else a power cut could leave an empty file in the old one's place
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def step_name(step: int) -> str:
    return f"step_{step:06}"


def by_step(folder: Path, suffix: str = "", *, prefix: str = "") -> dict[int, Path]:
    """The folder's entries named `step_N`, in order. Others, such as `step_000050_best`, are the user's."""
    pattern = re.compile(f"{re.escape(prefix)}step_([0-9]+){re.escape(suffix)}")
    found = {int(match[1]): path for path in folder.glob("*") if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items()))


def allow_many_open_files() -> None:
    """Raises the soft limit, which connections and child processes soon reach."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
