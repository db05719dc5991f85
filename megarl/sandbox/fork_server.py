"""The fork server: a process that builds a program once, and then forks a sandbox process on each request.

The pool starts it as `python -m megarl.sandbox.fork_server PROGRAM SETUP CONTROL LIFELINE`. PROGRAM is a
class's `module:Name`, and the others are file descriptors:

- SETUP brings the class's arguments. The reply is an error message, which is empty if the program was built.
- CONTROL brings requests to fork, each with an id, a socket and a lifeline for the new process. When that
  process ends, the server replies with its id and exit status.
- LIFELINE is the read end of a pipe that nobody writes to. When the pool closes the other end, or dies, the
  kernel kills the process that the lifeline belongs to.
"""

import contextlib
import faulthandler
import fcntl
import gc
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import NoReturn, Protocol

from megarl.errors import InputError
from megarl.sandbox import wire


class SandboxProgram(Protocol):
    """What a pool runs. The fork server calls the constructor, and each forked process calls `serve`."""

    def serve(self, channel: socket.socket) -> None:
        """Sends one reply for each request, until the caller has gone."""


def kill_when_closed(lifeline: int, process_group: int) -> None:
    """Has the kernel kill the process group when the write end of the `lifeline` pipe is closed.

    The usual alternatives fail here: a watcher thread does not run while a hung function holds the GIL, and
    a parent-death signal fires as soon as the thread that started the child ends.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -process_group)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(program_name: str, setup_descriptor: str, control_descriptor: str, lifeline: str) -> None:
    faulthandler.enable()
    control = socket.socket(fileno=int(control_descriptor))
    control.set_inheritable(False)
    with socket.socket(fileno=int(setup_descriptor)) as setup, setup.makefile("rb") as stream:
        setup.set_inheritable(False)
        try:
            program = pkgutil.resolve_name(program_name)(*wire.read(stream))
        except InputError as error:
            setup.sendall(wire.encode(str(error)))
            signal.pause()  # the pool reads the message, and then ends this process
        setup.sendall(wire.encode(""))
    if threads := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        print(f"threads that were started on import do not run in forked processes: {', '.join(threads)}")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # numpy's threads survive a fork
    gc.freeze()  # otherwise a fork's first garbage collection would copy every page that it shares
    with contextlib.suppress(ConnectionError):  # the pool's process has died
        _serve_fork_requests(program, control, int(lifeline))


def _serve_fork_requests(program: SandboxProgram, control: socket.socket, lifeline: int) -> None:
    ids_by_pid: dict[int, bytes] = {}
    # SIGCHLD writes to this socket, so that one `select` waits for both requests and exits.
    signals, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(signal_writer.fileno(), warn_on_full_buffer=False)
    while True:
        ready, _, _ = select.select([control, signals], [], [])
        if signals in ready:
            signals.recv(4096)
            _report_exits(ids_by_pid, control)
        if control in ready:
            fork_id, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if not fork_id:
                return
            if pid := os.fork():
                ids_by_pid[pid] = fork_id
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                signal.set_wakeup_fd(-1)
                for inherited in (control, signals, signal_writer):
                    inherited.close()
                os.close(lifeline)
                _run_in_fork(program, *descriptors)


def _report_exits(ids_by_pid: dict[int, bytes], control: socket.socket) -> None:
    while ids_by_pid:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if fork_id := ids_by_pid.pop(pid, None):
            control.send(b"%s %d" % (fork_id, os.waitstatus_to_exitcode(status)))


def _run_in_fork(program: SandboxProgram, channel_descriptor: int, lifeline: int) -> NoReturn:
    try:
        os.setsid()  # a process group of its own, so that its children die with it
        kill_when_closed(lifeline, os.getpid())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # until the program has something to interrupt
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # out of memory, the kernel kills these first
        _reseed()
        channel = socket.socket(fileno=channel_descriptor)
        channel.set_inheritable(False)
        channel.sendall(wire.encode(os.getpid()))
        program.serve(channel)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reseed() -> None:
    """Keeps the forks from all drawing the same random numbers. Python's `random` reseeds itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


if __name__ == "__main__":
    main(*sys.argv[1:])
