"""Runs Python that a model wrote, under bubblewrap or on a Sandbox Fusion server, and never without either.

`bubblewrap` starts one sandbox for each program: `mounts` chooses what it sees, `syscall_filter` what it may
ask of the kernel, and `usage` measures it. `first_process` runs inside. `fusion` is the server's client.
"""

import math
import time
from collections.abc import Sequence

from megarl.sandbox.untrusted import bubblewrap, fusion
from megarl.sandbox.untrusted.execution import Execution, Limits, SandboxError

__all__ = ["Execution", "SandboxError", "check_sandbox", "run_python"]

DEFAULT_TIMEOUT = 6.0
DEFAULT_MEMORY_MB = 1024
DEFAULT_PACKAGES = ("numpy", "scipy", "sympy", "mpmath", "sortedcontainers")
_PATIENCE_SECONDS = 120  # how long a busy node may hold a program up, unless the caller has a deadline


def run_python(
    code: str,
    stdin: str = "",
    *,
    timeout: float = DEFAULT_TIMEOUT,
    memory_mb: int = DEFAULT_MEMORY_MB,
    packages: Sequence[str] = DEFAULT_PACKAGES,
    sandbox_fusion_url: str | None = None,
    deadline: float | None = None,
) -> Execution:
    """Runs a program to its end or to a limit. Raises SandboxError only if the sandbox itself fails.

    Args:
        timeout: the seconds that the program may compute or sleep. Waiting for a free core does not count.
        packages: what it may import besides the standard library, if that is installed.
        deadline: a `time.monotonic()` at which it is stopped in any case.
    """
    if not (0 < timeout < math.inf and memory_mb > 0):
        raise ValueError("timeout and memory_mb must be positive")
    limits = Limits(timeout, memory_mb, deadline or time.monotonic() + timeout + _PATIENCE_SECONDS)
    # A model can write lone surrogates, which UTF-8 cannot hold.
    code_bytes, stdin_bytes = code.encode(errors="replace"), stdin.encode(errors="replace")
    if sandbox_fusion_url:
        return fusion.run(sandbox_fusion_url, code_bytes, stdin_bytes, limits)
    bubblewrap.check()
    return bubblewrap.run(code_bytes, stdin_bytes, limits, tuple(packages))


def check_sandbox(
    memory_mb: int = DEFAULT_MEMORY_MB,
    packages: Sequence[str] = DEFAULT_PACKAGES,
    sandbox_fusion_url: str | None = None,
) -> None:
    """Raises SandboxError, saying what to do, unless a small program runs with these settings."""
    execution = run_python(
        "print(input())", "ok", memory_mb=memory_mb, packages=packages, sandbox_fusion_url=sandbox_fusion_url
    )
    if execution.failure or execution.stdout != "ok\n":
        problem = execution.failure or "wrong output"
        raise SandboxError(f"the sandbox cannot run a one-line program ({problem}) {execution.stderr[-300:]}")
