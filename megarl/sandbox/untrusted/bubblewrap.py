"""Runs a program in namespaces of its own, with no network and none of the user's files or variables."""

import contextlib
import ctypes
import functools
import json
import math
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import BinaryIO

from megarl.sandbox.untrusted import first_process, mounts, syscall_filter
from megarl.sandbox.untrusted.execution import (
    MAX_DISK_BYTES,
    MAX_OUTPUT_BYTES,
    MAX_PROCESSES,
    OUT_OF_MEMORY,
    OUT_OF_TIME,
    TOO_MUCH_OUTPUT,
    Execution,
    Limits,
    SandboxError,
    exit_failure,
)
from megarl.sandbox.untrusted.usage import Usage

_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_NOBODY = 65534
_MIN_KERNEL = (5, 14)  # which began to count a user's processes for each namespace
_START_SECONDS = 30
_LAST_SECONDS = 5  # with less before the deadline, earlier programs are to blame if a start is not finished
_POLL_SECONDS = 0.05
_STDIN = "/tmp/.stdin"  # where a program can delete it, before it starts others that must not read it
_FIRST_PROCESS = Path(first_process.__file__).read_text()
_VARIABLES = {
    "HOME": "/tmp",
    "PATH": str(mounts.PYTHON.parent),
    "LD_ORIGIN_PATH": str(mounts.PYTHON.parent),  # without /proc, this is how Python finds its own libraries
    "PYTHONPATH": mounts.PACKAGES,
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # the same program gets the same score
    # Thread pools and their heaps would use up the limits on processes and address space.
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}
_COUNT_THREADS = f"""
import _thread, os, time
_thread.stack_size(2**18)
for count in range({MAX_PROCESSES + 1}):
    try:
        _thread.start_new_thread(time.sleep, (60,))
    except RuntimeError:
        break
print(count, flush=True)
os._exit(0)  # Python may crash if it shuts down while threads start
"""
_HOW_TO_ALLOW = (
    "It needs version 0.7 or later, and the right to create user namespaces. In Docker, add --security-opt "
    "seccomp=unconfined --security-opt apparmor=unconfined; in Kubernetes, set the seccompProfile and the "
    "appArmorProfile to Unconfined; on Ubuntu, give bwrap an AppArmor profile that allows userns"
)


@functools.cache
def check() -> None:
    """Raises SandboxError, saying what to do, unless the sandbox works here and its limits bind."""
    if not shutil.which("bwrap"):
        raise SandboxError("bubblewrap is not installed; install it, as with `apt-get install bubblewrap`")
    system = os.uname()
    kernel = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if kernel < _MIN_KERNEL or system.machine not in syscall_filter.MACHINES:
        raise SandboxError(
            f"the sandbox needs Linux 5.14 or later on {' or '.join(syscall_filter.MACHINES)}, "
            f"and this is {system.release} on {system.machine}"
        )
    if not Path("/proc/thread-self/children").exists():
        raise SandboxError("the sandbox needs a kernel that was built with CONFIG_PROC_CHILDREN")
    limits = Limits(_START_SECONDS, 256, time.monotonic() + 2 * _START_SECONDS)
    try:
        execution = run(_COUNT_THREADS.encode(), b"", limits, ())
    except SandboxError as error:
        raise SandboxError(f"{error}. {_HOW_TO_ALLOW}") from None
    if execution.failure:
        raise SandboxError(f"Python does not work under bubblewrap: {execution.stderr[-300:]}")
    if not 0 < int(execution.stdout) < MAX_PROCESSES:
        raise SandboxError(
            "the sandbox's limit on processes does not work here; run as a user other than root"
        )


def run(code: bytes, stdin: bytes, limits: Limits, packages: tuple[str, ...]) -> Execution:
    try:
        with contextlib.closing(_Sandbox()) as sandbox:
            sandbox.start(code, stdin, limits, packages)
            return sandbox.finish(limits)
    except OSError as error:
        raise SandboxError(f"bubblewrap could not be run: {error}") from None


class _Sandbox:
    """One program's sandbox. Once it is closed, none of its processes is left."""

    def __init__(self) -> None:
        self._files = contextlib.ExitStack()
        self._bwrap: subprocess.Popen[bytes] | None = None
        self._first_process = 0
        # Output goes to files, so a program never waits for this process to read it.
        self._stdout = self._memory_file(b"")
        self._stderr = self._memory_file(b"")

    def start(self, code: bytes, stdin: bytes, limits: Limits, packages: tuple[str, ...]) -> None:
        self._started_at = time.monotonic()
        user = _NOBODY if _is_root() else 0
        program, data, seccomp = (
            self._memory_file(content).fileno() for content in (code, stdin, syscall_filter.compile_filter())
        )
        self._status, status = self._socket_pair()  # the first process writes to it, and closes it by ending
        info, their_info = self._socket_pair()
        users_mapped, their_users_mapped = self._socket_pair()
        passed = [program, data, seccomp, status.fileno(), their_info.fileno()]
        command = [
            shutil.which("bwrap") or "bwrap",
            *["--unshare-all", "--unshare-user", "--as-pid-1", "--die-with-parent", "--new-session"],
            *["--hostname", "sandbox", "--cap-drop", "ALL", "--seccomp", seccomp],
            *["--perms", "777", "--size", MAX_DISK_BYTES + len(stdin), "--tmpfs", "/tmp"],
            *["--info-fd", their_info.fileno(), *mounts.mount_options(packages)],
            *["--file", data, _STDIN, "--symlink", _STDIN, "/dev/stdin"],
            *["--file", program, first_process.PROGRAM],
            *["--remount-ro", "/", "--chdir", "/tmp"],
        ]
        if user:
            passed.append(their_users_mapped.fileno())
            command += ["--userns-block-fd", passed[-1], "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        command += [mounts.PYTHON, "-s", "-P", "-c", _FIRST_PROCESS, status.fileno(), max(passed), user]
        command += [math.ceil(limits.seconds) + 1, limits.memory_mb * 2**20, MAX_DISK_BYTES, MAX_PROCESSES]
        self._bwrap = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self._stdout,
            stderr=self._stderr,
            pass_fds=passed,
            env=_VARIABLES,
        )
        for theirs in (status, their_info, their_users_mapped):
            theirs.close()
        with info.makefile("rb") as stream, contextlib.suppress(ValueError):  # empty if bubblewrap has failed
            self._first_process = json.load(stream)["child-pid"]
        if user and self._first_process:
            for name in ("uid_map", "gid_map"):  # root sets the sandbox up, and nobody runs the program
                Path(f"/proc/{self._first_process}/{name}").write_text(f"0 0 1\n{user} {user} 1\n")
        users_mapped.close()

    def finish(self, limits: Limits) -> Execution:
        assert self._bwrap
        if not self._has_news(min(limits.deadline, self._started_at + _START_SECONDS)):
            if limits.deadline < self._started_at + _LAST_SECONDS:
                return Execution(failure=OUT_OF_TIME)
            raise SandboxError("bubblewrap hangs while it starts a sandbox")
        if not self._status.recv(64):
            self._stop()
            reason = _read_output(self._stderr).strip().rpartition("\n")[2]
            raise SandboxError(f"bubblewrap could not start a sandbox: {reason or 'it gave no reason'}")
        failure = self._watch(limits)
        self._stop()
        if self._has_flooded():
            failure = TOO_MUCH_OUTPUT
        elif not failure and self._bwrap.returncode < 0:  # a program's own signal comes as a positive status
            raise SandboxError(f"bubblewrap was killed by signal {-self._bwrap.returncode}")
        failure = failure or exit_failure(self._bwrap.returncode)
        return Execution(_read_output(self._stdout), _read_output(self._stderr), failure)

    def close(self) -> None:
        with self._files:
            self._stop()

    def _watch(self, limits: Limits) -> str:
        """Waits until the program ends, or returns the limit that it has hit."""
        usage = Usage(self._first_process)
        while not self._has_news(min(time.monotonic() + _POLL_SECONDS, limits.deadline)):
            usage.measure()
            if usage.seconds > limits.seconds or time.monotonic() >= limits.deadline:
                return OUT_OF_TIME
            if usage.memory_bytes > limits.memory_mb * 2**20:
                return OUT_OF_MEMORY
            if self._has_flooded():
                return TOO_MUCH_OUTPUT
        return ""

    def _stop(self) -> None:
        """bubblewrap waits for the first process, which the kernel lets end only after all the others."""
        if self._bwrap is None or self._bwrap.poll() is not None:
            return
        if self._first_process:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._first_process, signal.SIGKILL)
        else:
            self._bwrap.kill()
        self._bwrap.wait()

    def _has_news(self, until: float) -> bool:
        poll = select.poll()
        poll.register(self._status, select.POLLIN)
        return bool(poll.poll(max(0, until - time.monotonic()) * 1000))

    def _has_flooded(self) -> bool:
        return any(
            os.fstat(file.fileno()).st_size > MAX_OUTPUT_BYTES for file in (self._stdout, self._stderr)
        )

    def _memory_file(self, content: bytes) -> BinaryIO:
        descriptor = _LIBC.memfd_create(b"sandbox", _MFD_CLOEXEC)  # conda's Python has no os.memfd_create
        if descriptor < 0:
            raise OSError(os.strerror(ctypes.get_errno()))
        file = self._files.enter_context(os.fdopen(descriptor, "w+b"))
        file.write(content)
        file.seek(0)
        return file

    def _socket_pair(self) -> tuple[socket.socket, socket.socket]:
        ours, theirs = map(self._files.enter_context, socket.socketpair())
        ours.settimeout(_START_SECONDS)
        return ours, theirs


def _is_root() -> bool:
    """Says whether this process can become nobody. In a container with one user, "root" is that user."""
    ranges = [list(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return os.geteuid() == 0 and any(first <= _NOBODY < first + count for first, _, count in ranges)


def _read_output(file: BinaryIO) -> str:
    return os.pread(file.fileno(), MAX_OUTPUT_BYTES, 0).decode(errors="replace")
