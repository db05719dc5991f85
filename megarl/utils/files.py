"""Files: writing them safely, naming them by step, and the limit on how many are open."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAX_OPEN_FILES = 2**20  # a container may allow a billion, and some programs loop over all to close them


@contextmanager
def name_file_on_error(path: Path) -> Iterator[None]:
    """Adds `path` to an OSError that names no file, as that of a failed write does not."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so that a full disk or a crash leaves the old one intact."""
    target = path.resolve()  # so that a symbolic link is followed and not replaced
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
    """Maps each step to the folder's entry `step_N`, in order. Names like `step_000050_best` are ignored."""
    pattern = re.compile(f"{re.escape(prefix)}step_([0-9]+){re.escape(suffix)}")
    found = {int(match[1]): path for path in folder.glob("*") if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items()))


def allow_many_open_files() -> None:
    """Raises the soft limit on open files, which connections and child processes would soon reach."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
