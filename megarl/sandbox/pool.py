"""ProcessPool for code that may block, spin or exit. Each has one user at a time.

They are forks of a server that has done the imports, so one starts in milliseconds and shares their memory.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from typing import Any

from megarl.errors import InputError, RunError
from megarl.sandbox import wire
from megarl.sandbox.lifeline import ending, kill_when_closed
from megarl.utils.files import allow_many_open_files

INTERRUPT_SECONDS = 2  # how long an interrupted process may take to stop before it is killed
_SERVER = (sys.executable, "-P", "-u", "-m", "megarl.sandbox.fork_server")
_STARTUP_SECONDS = 600
_FORKS_AT_ONCE = 16  # so few requests always fit in the socket's buffer
_STATUS_SECONDS = 2  # between a process's end and the server's word of it


class ProcessDied(Exception):
    """The message says how."""


class SandboxProcess:
    """Answers one message at a time."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        lifeline: int,
        end: asyncio.Future[str],
    ) -> None:
        self.reusable = False  # its user says so, or it is killed after this use
        self._reader, self._writer, self._lifeline, self._end = reader, writer, lifeline, end
        self._pid = 0
        self._reply = asyncio.create_task(self._receive())

    @property
    def alive(self) -> bool:
        return not (self._end.done() or self._reader.at_eof())

    @property
    def busy(self) -> bool:
        return not self._reply.done()

    async def started(self) -> None:
        self._pid = await self.reply()

    def send(self, message: Any) -> None:
        self._writer.write(wire.encode(message))
        self._reply = asyncio.create_task(self._receive())

    async def reply(self, timeout: float | None = None) -> Any:
        """To the last message. Raises ProcessDied, or TimeoutError, after which it may be awaited again."""
        awaited: list[asyncio.Future[Any]] = [self._reply, self._end]
        if not (await asyncio.wait(awaited, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]:
            raise TimeoutError
        if self._reply.done() and not isinstance(reply := self._reply.result(), ProcessDied):
            return reply
        await asyncio.wait([self._end], timeout=_STATUS_SECONDS)
        raise ProcessDied(self._end.result() if self._end.done() else "it closed its connection")

    async def interrupt(self, timeout: float) -> bool:
        """Stops what it is doing, as Ctrl-C would. Says whether it is ready for another message."""
        if self.busy and self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGINT)
        try:
            await self.reply(timeout)
        except (TimeoutError, ProcessDied):
            return False
        return self.alive

    def kill(self) -> None:
        """With whatever it has started."""
        self._reply.cancel()
        self._writer.transport.abort()
        os.close(self._lifeline)

    async def _receive(self) -> Any:
        try:
            return await wire.receive(self._reader)
        except (EOFError, ConnectionError):
            return ProcessDied()


class _ForkServer:
    def __init__(self, key: str, program: str, arguments: tuple[Any, ...]) -> None:
        self._key = key
        self._ends: dict[int, asyncio.Future[str]] = {}
        self._numbers = itertools.count()
        self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        setup, their_setup = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        with their_control, their_setup, os.fdopen(lifeline):
            descriptors = (their_setup.fileno(), their_control.fileno(), lifeline)
            self._process = subprocess.Popen(
                [*_SERVER, program, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a user's code prints is a log, never a command's output
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            kill_when_closed(lifeline, self._process.pid)
        self._starting = asyncio.create_task(self._start(setup, arguments))
        self.alive = True

    async def started(self) -> None:
        if refusal := await asyncio.shield(self._starting):
            raise refusal

    async def fork(self) -> SandboxProcess:
        await self.started()
        channel, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_connection(sock=channel)
            number, end = next(self._numbers), asyncio.get_running_loop().create_future()
            their_lifeline, lifeline = os.pipe()
            try:
                socket.send_fds(self._control, [b"%d" % number], [theirs.fileno(), their_lifeline])
                self._ends[number] = end
            except OSError:
                end.set_result("the fork server is gone")
            finally:
                os.close(their_lifeline)
        process = SandboxProcess(reader, writer, lifeline, end)
        try:
            await process.started()
        except BaseException:
            process.kill()
            raise
        return process

    def stop(self) -> None:
        if self.alive:
            self.alive = False
            self._starting.cancel()
            asyncio.get_running_loop().remove_reader(self._control)
            self._control.close()
            os.close(self._lifeline)
            self._process.wait()

    async def _start(self, setup: socket.socket, arguments: tuple[Any, ...]) -> Exception | None:
        reader, writer = await asyncio.open_connection(sock=setup)
        with contextlib.closing(writer):
            writer.write(wire.encode(arguments))  # not on the command line, which other users can read
            try:
                refusal = await asyncio.wait_for(wire.receive(reader), _STARTUP_SECONDS)
            except TimeoutError:
                return RunError(f"{self._key}: still importing after {_STARTUP_SECONDS} s")
            except (EOFError, ConnectionError):
                return RunError(f"{self._key}: its process died while importing it")
        asyncio.get_running_loop().add_reader(self._control, self._note_end)
        return InputError(refusal) if refusal else None

    def _note_end(self) -> None:
        try:
            number, status = map(int, self._control.recv(64).split())
        except (ValueError, ConnectionError):  # the server itself has ended; its forks live on
            self.stop()
        else:
            self._ends.pop(number).set_result(ending(status))


class ProcessPool:
    def __init__(self, key: str, program: str, arguments: tuple[Any, ...], limit: int) -> None:
        """`program` names a class. The server builds it with `arguments`, and each fork runs its `serve`.

        `key` is the setting that an error names.
        """
        allow_many_open_files()  # a process takes two, and its requests more
        self._key, self._program, self._arguments = key, program, arguments
        self._server = _ForkServer(key, program, arguments)
        self._admission, self._forks = asyncio.Semaphore(limit), asyncio.Semaphore(_FORKS_AT_ONCE)
        self._idle: list[SandboxProcess] = []

    async def started(self) -> None:
        """Returns once the program is built, and raises what kept it from that."""
        await self._server.started()

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[SandboxProcess]:
        async with self._admission:
            process = self._take_idle() or await self._fork()
            process.reusable = False
            try:
                yield process
            finally:
                if process.reusable:
                    self._idle.append(process)
                else:
                    process.kill()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()
        self._server.stop()
        await asyncio.sleep(0)  # for the tasks that this has cancelled

    def _take_idle(self) -> SandboxProcess | None:
        while self._idle:
            if (process := self._idle.pop()).alive:
                return process
            process.kill()
        return None

    async def _fork(self) -> SandboxProcess:
        async with self._forks:
            with contextlib.suppress(ProcessDied):  # the server may have been killed just now
                return await self._live_server().fork()
            try:
                return await self._live_server().fork()
            except ProcessDied as error:
                raise RunError(
                    f"{self._key}: no process starts ({error}); lower rollout.max_episodes"
                ) from None

    def _live_server(self) -> _ForkServer:
        if not self._server.alive:
            self._server = _ForkServer(self._key, self._program, self._arguments)
        return self._server
