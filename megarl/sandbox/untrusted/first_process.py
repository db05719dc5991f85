"""The first process in a sandbox. It forks the program under its limits, and exits when that does.

The kernel then kills whatever else is left. This file runs as a script, where megarl cannot be imported.
"""

import os
import resource
import sys

PROGRAM = "/program.py"
_MAX_OPEN_FILES = 128


def wait_for(program: int) -> None:
    while True:
        pid, status = os.wait()  # this also collects orphans
        if pid == program:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def restrict(user: int, seconds: int, memory_bytes: int, file_bytes: int, processes: int) -> None:
    if user:  # root is exempt from the limit on processes
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for limit, value in (
        (resource.RLIMIT_CPU, seconds),
        (resource.RLIMIT_AS, memory_bytes),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_NOFILE, _MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))


def main(started: int, last_descriptor: int, *limits: int) -> None:
    if program := os.fork():
        wait_for(program)
    with open(PROGRAM, "rb") as source, open("/dev/stdin", "rb") as stdin:  # noqa: PTH123
        code = source.read()
        os.dup2(stdin.fileno(), 0)
    restrict(*limits)
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__ = PROGRAM
    sys.argv = [PROGRAM]
    # Every failure from here on is the program's, and it has no way to say otherwise.
    os.write(started, b"started")
    os.closerange(3, last_descriptor + 1)
    exec(compile(code, PROGRAM, "exec"), vars(module))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
