"""Ties a process group's life to a pipe."""

import fcntl
import os
import signal


def kill_when_closed(read_end: int, process_group: int) -> None:
    """Has the kernel kill the group when the pipe's write end closes, as it does when its holder dies.

    A watcher thread would not run while a hung function holds the GIL, and a parent-death signal
    fires as soon as the thread that started the child ends.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -process_group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def ending(status: int) -> str:
    """How a process ended, in words."""
    return f"exit status {status}" if status >= 0 else f"signal {-status}"
