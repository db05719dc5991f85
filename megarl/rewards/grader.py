"""One grader process, as its parent sees it."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from megarl.errors import RunError
from megarl.rewards.request import Request
from megarl.rewards.score import Score, failure
from megarl.sandbox import wire
from megarl.sandbox.lifeline import ending, kill_when_closed

_STARTUP_SECONDS = 600
_GRACE_SECONDS = 1  # for an async function's process to report a time-out by itself


class Grader:
    """Starts at once, without an event loop. Once dead it stays dead."""

    def __init__(self, spec: str, kwargs: dict[str, Any], timeout: float) -> None:
        self.alive, self.is_async = True, False
        self._timeout = timeout
        self._timed_out = failure(f"the reward function took more than reward.timeout ({timeout:g} s)")
        self._jobs: dict[int, asyncio.Future[Score | None]] = {}
        self._numbers = itertools.count()
        self._last_progress = 0.0
        self._starting: asyncio.Task[None] | None = None
        self._listening: asyncio.Task[None] | None = None
        self._socket, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        program = [sys.executable, "-P", "-u", "-m", "megarl.rewards.grader_main"]
        with theirs, os.fdopen(lifeline):
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), spec, str(timeout)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what the function prints is a log, never a command's output
                pass_fds=(theirs.fileno(), lifeline),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            kill_when_closed(lifeline, self._process.pid)
        # Not on the command line, which other users can read. A death is reported by `started`.
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(wire.encode(kwargs))

    async def started(self) -> None:
        """Returns once the function is loaded."""
        self._starting = self._starting or asyncio.create_task(self._connect())
        await asyncio.shield(self._starting)

    async def grade(self, request: Request) -> Score | None:
        """None if the process died while it held other jobs too, so that any of them may be to blame."""
        await self.started()
        if not self.alive:
            return None
        job = next(self._numbers)
        self._writer.write(wire.encode((job, request)))
        if not self._jobs:
            self._last_progress = time.monotonic()
        result = self._jobs[job] = asyncio.get_running_loop().create_future()
        patience = self._timeout + (_GRACE_SECONDS if self.is_async else 0)
        try:
            while not result.done():
                await asyncio.wait([result], timeout=self._last_progress + patience - time.monotonic())
                if not result.done() and time.monotonic() >= self._last_progress + patience:
                    self._die(self._timed_out)
        except asyncio.CancelledError:
            if not self.is_async:
                self._die()  # the next job must not wait behind this one on its own time
            raise
        return result.result()

    async def close(self) -> None:
        self._die()
        tasks = [task for task in (self._starting, self._listening) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._socket.close()

    async def _connect(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._socket)
        try:
            hello = await asyncio.wait_for(wire.receive(reader), _STARTUP_SECONDS)
        except TimeoutError:
            hello = f"reward.function: still importing after {_STARTUP_SECONDS} s"
        except (EOFError, ConnectionError):
            hello = f"reward.function: its process died while importing it ({self._stop()})"
        except asyncio.CancelledError:
            self._writer.close()
            raise
        if isinstance(hello, str):
            self._stop()
            self._writer.close()
            raise RunError(hello)
        self.is_async = hello
        self._listening = asyncio.create_task(self._listen(reader))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                job, score = await wire.receive(reader)
                self._last_progress = time.monotonic()
                if result := self._jobs.pop(job, None):
                    result.set_result(score or self._timed_out)
        except (EOFError, ConnectionError):
            self._die()
        finally:
            self._writer.close()

    def _die(self, score: Score | None = None) -> None:
        status = self._stop()
        score = score or failure(f"the reward function's process died ({status})")
        for result in self._jobs.values():
            result.set_result(score if len(self._jobs) == 1 else None)
        self._jobs.clear()

    def _stop(self) -> str:
        """Kills the process with whatever it started, and says how it ended."""
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            os.close(self._lifeline)
        return ending(self._process.wait())
