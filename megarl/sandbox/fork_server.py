"""The program of a fork server: `python -m megarl.sandbox.fork_server PROGRAM SETUP CONTROL LIFELINE`.

It reads the program's arguments from SETUP, builds it, and answers with why it could not, if so. Each message
on CONTROL brings a number, a socket and a lifeline for one fork, and is answered with that fork's status.
"""

import contextlib
import faulthandler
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
from megarl.sandbox.lifeline import kill_when_closed


class Program(Protocol):
    def serve(self, channel: socket.socket) -> None:
        """Answers each message with one, until the other side has gone."""


def _serve_forks(program: Program, control: socket.socket, lifeline: int) -> None:
    numbers: dict[int, bytes] = {}  # by process id
    alarm, bell = socket.socketpair()
    bell.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell.fileno(), warn_on_full_buffer=False)
    while True:
        ready, _, _ = select.select([control, alarm], [], [])
        if alarm in ready:
            alarm.recv(4096)
            _report_ended(numbers, control)
        if control in ready:
            number, descriptors, _, _ = socket.recv_fds(control, 64, 2)
            if not number:
                return
            if pid := os.fork():
                numbers[pid] = number
                for descriptor in descriptors:
                    os.close(descriptor)
            else:
                signal.set_wakeup_fd(-1)
                for inherited in (control, alarm, bell):
                    inherited.close()
                os.close(lifeline)
                _be_fork(program, *descriptors)


def _report_ended(numbers: dict[int, bytes], control: socket.socket) -> None:
    while numbers:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        if number := numbers.pop(pid, None):
            control.send(b"%s %d" % (number, os.waitstatus_to_exitcode(status)))


def _be_fork(program: Program, descriptor: int, lifeline: int) -> NoReturn:
    try:
        os.setsid()
        kill_when_closed(lifeline, os.getpid())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # until there is something to interrupt
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # out of memory, the kernel kills these first
        _reseed()
        channel = socket.socket(fileno=descriptor)
        channel.set_inheritable(False)
        channel.sendall(wire.encode(os.getpid()))
        program.serve(channel)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reseed() -> None:
    """Or every fork would draw the same numbers. Python's own `random` sees to that itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(name: str, setup_descriptor: str, control_descriptor: str, lifeline: str) -> None:
    faulthandler.enable()
    control = socket.socket(fileno=int(control_descriptor))
    control.set_inheritable(False)
    with socket.socket(fileno=int(setup_descriptor)) as setup, setup.makefile("rb") as stream:
        setup.set_inheritable(False)
        try:
            program = pkgutil.resolve_name(name)(*wire.read(stream))
        except InputError as error:
            setup.sendall(wire.encode(str(error)))
            signal.pause()  # until the parent, which has yet to read that, ends us
        setup.sendall(wire.encode(""))
    if started := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        print(f"threads that were started on import do not run in episodes: {', '.join(started)}")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # numpy's, which survive a fork
    gc.freeze()  # or a fork's first collection would copy every page that it shares
    _serve_forks(program, control, int(lifeline))


if __name__ == "__main__":
    main(*sys.argv[1:])
