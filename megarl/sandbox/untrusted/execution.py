"""The limits that a program runs under, and what comes of running it."""

from dataclasses import dataclass

from megarl.errors import RunError

MAX_PROCESSES = 16  # threads count too
MAX_DISK_BYTES = 64 * 2**20
MAX_OUTPUT_BYTES = 16 * 2**20  # for each of stdout and stderr
OUT_OF_TIME = "time limit"
OUT_OF_MEMORY = "memory limit"
TOO_MUCH_OUTPUT = "output limit"


class SandboxError(RunError):
    """The sandbox failed, so nothing is known about the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float  # of computing or sleeping
    memory_mb: int
    deadline: float  # by `time.monotonic()`


@dataclass(frozen=True)
class Execution:
    """What a program wrote. `failure` is empty if it succeeded, else "exit status N" or the limit it hit."""

    stdout: str = ""
    stderr: str = ""
    failure: str = ""


def exit_failure(status: int) -> str:
    return f"exit status {status}" if status else ""
