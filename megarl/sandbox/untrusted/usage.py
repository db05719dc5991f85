"""Measures the time and memory that a sandbox's processes use together."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Places in /proc/PID/stat, counted from the state. The ticks include those of children that have ended.
_TICKS, _RESIDENT_PAGES = slice(11, 15), 21
_NOT_ASLEEP = (b"R", b"D")  # running, waiting for a core, or waiting for a disk


class Usage:
    """`seconds` counts computing and sleeping, but not waiting for a core, so a busy node adds nothing."""

    def __init__(self, first_process: int) -> None:
        self.seconds = 0.0
        self.memory_bytes = 0
        self._first_process = first_process
        self._asleep_seconds = 0.0
        self._measured_at = time.monotonic()

    def measure(self) -> None:
        threads = list(_threads_under(self._first_process))
        now = time.monotonic()
        if not any(stat[0] in _NOT_ASLEEP for _, stat in threads):
            self._asleep_seconds += now - self._measured_at
        self._measured_at = now
        ticks = 0
        for pid in {pid for pid, _ in threads}:
            with contextlib.suppress(OSError):
                ticks += sum(map(int, _read_stat(Path(f"/proc/{pid}"))[_TICKS]))
        self.seconds = ticks / _TICKS_PER_SECOND + self._asleep_seconds
        # Any living thread reports its process's memory, even after the first one has ended.
        pages = {pid: int(stat[_RESIDENT_PAGES]) for pid, stat in threads if stat[0] != b"Z"}
        self.memory_bytes = sum(pages.values()) * _PAGE_BYTES


def _threads_under(pid: int) -> Iterator[tuple[int, list[bytes]]]:
    """Yields each thread's process and status. psutil would read every process of the node to find them."""
    for thread in _threads_of(pid):
        with contextlib.suppress(OSError):  # it has just ended
            yield pid, _read_stat(thread)
            for child in (thread / "children").read_bytes().split():
                yield from _threads_under(int(child))


def _threads_of(pid: int) -> list[Path]:
    try:
        return list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []


def _read_stat(folder: Path) -> list[bytes]:
    # The program chooses the name before the last bracket.
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()
