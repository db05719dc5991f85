"""Starts, reuses and kills sandbox processes.

They are forks of a server that has already done the imports, so each starts in milliseconds and they share
that memory. No process outlives the pool's own, however that one ends.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from megarl.errors import InputError, RunError
from megarl.sandbox import wire
from megarl.sandbox.fork_server import kill_when_closed
from megarl.utils.files import allow_many_open_files

INTERRUPT_SECONDS = 2  # how long an interrupted process may take to stop before it is killed
STARTUP_SECONDS = 600  # how long a program may take to import
_SERVER_COMMAND = (sys.executable, "-P", "-u", "-m", "megarl.sandbox.fork_server")
_MAX_PENDING_FORKS = 16  # this many requests always fit into the control socket's buffer
_EXIT_STATUS_SECONDS = 2  # how long to wait for the server to report the exit status of a dead process
_DISCONNECTED = object()


class ProcessDied(Exception):
    """A sandbox process ended before it replied. The message says how, such as "exit status 3"."""


class SandboxProcess:
    """The caller's handle on one sandbox process.

    Most callers `send` a request and await its `reply`. If the program handles several requests at once,
    `post` them and `receive` the replies in the order in which they come.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        lifeline: int,
        exit_status: asyncio.Future[str],
    ) -> None:
        self.reusable = False  # unless the caller sets this, the process is killed when it is released
        self._reader = reader
        self._writer = writer
        self._lifeline = lifeline
        self._exit_status = exit_status
        self._pid = 0
        self._reply = asyncio.create_task(self._read())

    @property
    def alive(self) -> bool:
        return not (self._exit_status.done() or self._reader.at_eof())

    @property
    def busy(self) -> bool:
        """Whether the last request is still unanswered."""
        return not self._reply.done()

    async def started(self) -> None:
        self._pid = await self.reply()

    def send(self, request: Any) -> None:
        self.post(request)
        self._reply = asyncio.create_task(self._read())

    async def reply(self, timeout: float | None = None) -> Any:
        """Returns the reply to the last `send`, or raises ProcessDied.

        After a TimeoutError the request is still running, and its reply may be awaited again.
        """
        awaited: list[asyncio.Future[Any]] = [self._reply, self._exit_status]
        done, _ = await asyncio.wait(awaited, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            raise TimeoutError
        if self._reply.done() and self._reply.result() is not _DISCONNECTED:
            return self._reply.result()
        raise await self._death()

    def post(self, request: Any) -> None:
        self._writer.write(wire.encode(request))

    async def receive(self) -> Any:
        """Returns the next reply to any request that was posted, or raises ProcessDied."""
        if (reply := await self._read()) is _DISCONNECTED:
            raise await self._death()
        return reply

    async def interrupt(self, timeout: float) -> bool:
        """Stops the running request, as Ctrl-C would. Returns whether the process can take another."""
        if self.busy and self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGINT)
        try:
            await self.reply(timeout)
        except (TimeoutError, ProcessDied):
            return False
        return self.alive

    def kill(self) -> None:
        """Kills the process and its children. Call it only once."""
        os.close(self._lifeline)
        self._reply.cancel()
        self._writer.transport.abort()

    async def _death(self) -> ProcessDied:
        done, _ = await asyncio.wait([self._exit_status], timeout=_EXIT_STATUS_SECONDS)
        return ProcessDied(self._exit_status.result() if done else "it closed its connection")

    async def _read(self) -> Any:
        try:
            return await wire.receive(self._reader)
        except (EOFError, ConnectionError):
            return _DISCONNECTED


class ProcessPool:
    """Lends out processes that all run one program. It must be built on the event loop that then uses it."""

    def __init__(
        self,
        key: str,
        program: str,
        arguments: tuple[Any, ...],
        limit: int,
        *,
        limit_key: str | None = None,
        prepare: Callable[[SandboxProcess], Awaitable[None]] | None = None,
    ) -> None:
        """
        Args:
            key: the config key that names the program, for error messages.
            program: the `module:Name` of a `SandboxProgram` class.
            arguments: for that class's constructor.
            limit: how many processes `acquire` lends out at once.
            limit_key: the config key that sets `limit`, for error messages.
            prepare: awaited once with each new process, before it is lent out.
        """
        allow_many_open_files()  # each process takes two descriptors, and its HTTP requests take more
        self._key = key
        self._program = program
        self._arguments = arguments
        self._limit = asyncio.Semaphore(limit)
        self._limit_key = limit_key
        self._prepare = prepare
        self._server = _ForkServer(key, program, arguments)
        self._pending_forks = asyncio.Semaphore(_MAX_PENDING_FORKS)
        self._idle: list[SandboxProcess] = []
        self._closed = False

    async def started(self) -> None:
        """Waits until the program is built, and raises the error if that failed."""
        await self._server.started()

    @contextlib.asynccontextmanager
    async def acquire(self) -> AsyncIterator[SandboxProcess]:
        """Lends out a process for one job, waiting if `limit` of them are in use."""
        async with self._limit:
            process = await self.take()
            try:
                yield process
            finally:
                self.release(process)

    async def take(self) -> SandboxProcess:
        """Returns an idle or a new process, regardless of `limit`. The caller must `release` it."""
        while self._idle:
            process = self._idle.pop()
            if process.alive:
                process.reusable = False
                return process
            process.kill()
        process = await self._fork()
        if self._prepare:
            try:
                await self._prepare(process)
            except BaseException:
                process.kill()
                raise
        return process

    def release(self, process: SandboxProcess) -> None:
        """Keeps the process for a later job if it is marked `reusable`, and otherwise kills it."""
        if process.reusable and not self._closed:
            self._idle.append(process)
        else:
            process.kill()

    async def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().kill()
        self._server.stop()
        await asyncio.sleep(0)  # lets the tasks that were just cancelled end

    async def _fork(self) -> SandboxProcess:
        async with self._pending_forks:
            with contextlib.suppress(ProcessDied):  # the server may have been killed just now, so try twice
                return await self._live_server().fork()
            try:
                return await self._live_server().fork()
            except ProcessDied as error:
                hint = f"; lower {self._limit_key}" if self._limit_key else ""
                raise RunError(
                    f"{self._key}: cannot start a process ({error}), perhaps for lack of memory{hint}"
                ) from None

    def _live_server(self) -> "_ForkServer":
        if not self._server.alive:
            self._server = _ForkServer(self._key, self._program, self._arguments)
        return self._server


class _ForkServer:
    """The pool's handle on a fork server. The module `fork_server` describes the sockets."""

    def __init__(self, key: str, program: str, arguments: tuple[Any, ...]) -> None:
        self._key = key
        self._exit_statuses: dict[int, asyncio.Future[str]] = {}  # by fork id
        self._fork_ids = itertools.count()
        self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        setup, their_setup = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        with their_control, their_setup, os.fdopen(their_lifeline):
            descriptors = (their_setup.fileno(), their_control.fileno(), their_lifeline)
            self._process = subprocess.Popen(
                [*_SERVER_COMMAND, program, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a user's code prints is a log, never a command's output
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
            kill_when_closed(their_lifeline, self._process.pid)
        self._starting = asyncio.create_task(self._start(setup, arguments))
        self.alive = True

    async def started(self) -> None:
        if error := await asyncio.shield(self._starting):
            raise error

    async def fork(self) -> SandboxProcess:
        await self.started()
        channel, their_channel = socket.socketpair()
        with their_channel:
            reader, writer = await asyncio.open_connection(sock=channel)
            fork_id = next(self._fork_ids)
            exit_status = asyncio.get_running_loop().create_future()
            their_lifeline, lifeline = os.pipe()
            try:
                socket.send_fds(self._control, [b"%d" % fork_id], [their_channel.fileno(), their_lifeline])
                self._exit_statuses[fork_id] = exit_status
            except OSError:
                exit_status.set_result("the fork server is gone")
            finally:
                os.close(their_lifeline)
        process = SandboxProcess(reader, writer, lifeline, exit_status)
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
            os.close(self._lifeline)
            self._process.wait()
            self._control.close()

    async def _start(self, setup: socket.socket, arguments: tuple[Any, ...]) -> Exception | None:
        """Returns its error rather than raising it, since nobody may ever await this task."""
        reader, writer = await asyncio.open_connection(sock=setup)
        with contextlib.closing(writer):
            writer.write(wire.encode(arguments))  # not on the command line, which other users can read
            try:
                error = await asyncio.wait_for(wire.receive(reader), STARTUP_SECONDS)
            except TimeoutError:
                return RunError(f"{self._key}: is still importing after {STARTUP_SECONDS} s")
            except (EOFError, ConnectionError):
                return RunError(f"{self._key}: its process died while importing it")
        asyncio.get_running_loop().add_reader(self._control, self._read_exit_status)
        return InputError(error) if error else None

    def _read_exit_status(self) -> None:
        try:
            fork_id, status = map(int, self._control.recv(64).split())
        except (ValueError, ConnectionError):  # the server itself has ended; its forks live on
            self.stop()
        else:
            description = f"exit status {status}" if status >= 0 else f"signal {-status}"
            self._exit_statuses.pop(fork_id).set_result(description)
