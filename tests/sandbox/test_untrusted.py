"""Programs under the real bubblewrap. Each is bounded, so that a broken guard harms nothing."""

import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
import venv
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from megarl.sandbox.untrusted import Execution, SandboxError, bubblewrap, fusion, run_python
from tests.support import sandbox_fusion_server
from tests.support.workers import ROOT


def errno_of(statement):
    """The number of the OSError that the statement raises in a sandbox, or 0."""
    execution = run_python(f"import os, socket\ntry: {statement}\nexcept OSError as e: exit(e.errno)")
    assert execution.stderr == ""
    return int(execution.failure.removeprefix("exit status ") or 0)


def processes_named(name):
    processes = [each.info for each in psutil.process_iter(["name", "status"])]
    return [each for each in processes if each["name"] == name and each["status"] != psutil.STATUS_ZOMBIE]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def daemon():
    """A name, and code that leaves a process of that name sleeping in a session of its own."""
    name = uuid.uuid4().hex[:15]
    return name, (
        "import ctypes, os, time\n"
        f"ctypes.CDLL(None).prctl(15, b'{name}')\n"
        "if not os.fork(): os.setsid(); time.sleep(60); os._exit(0)\n"
    )


def test_a_program_reads_its_input_and_gives_both_outputs_and_its_status():
    code = "import sys; print(input()[::-1], open('/dev/stdin').read()); sys.stderr.write('note'); exit(3)"
    assert run_python(code, "añb") == Execution("bña añb\n", "note", "exit status 3")


def test_a_program_cannot_reach_a_listener_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert errno_of(f"socket.create_connection({listener.getsockname()}, 5)") == errno.ECONNREFUSED


def test_a_program_sees_no_file_variable_or_descriptor_of_the_users(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("mine")
    monkeypatch.setenv("MY_OWN", "mine")
    paths = [str(secret), __file__, "/proc/self"]
    code = (
        f"import os; print([path for path in {paths} if os.path.exists(path)], 'MY_OWN' in os.environ)\n"
        "print([number for number in range(1024) if os.path.exists(number)])"
    )
    assert run_python(code).stdout == "[] False\n[0, 1, 2]\n"


def test_a_project_that_is_its_own_virtual_environment_stays_hidden(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (site_packages,) = tmp_path.glob("lib/*/site-packages")
    files = [tmp_path / "answers.txt", site_packages / "private.py", site_packages / "shared.py"]
    for file in files:
        file.write_text("value = 7")
    paths = list(map(str, files))
    code = f"import os, shared; print(shared.value, [*map(os.path.exists, {paths})]); import private"
    script = (
        f"from megarl.sandbox.untrusted import run_python; print(run_python({code!r}, packages=['shared']))"
    )
    output = subprocess.check_output([tmp_path / "bin/python", "-c", script], cwd=ROOT, text=True)
    assert "7 [False, False, False]" in output and "No module named \\'private\\'" in output


def test_only_the_named_packages_can_be_imported():
    execution = run_python("import numpy; print(numpy.linalg.det(2 * numpy.eye(2))); import pip")
    assert execution.stdout == "4.0\n" and "No module named 'pip'" in execution.stderr


def test_only_tmp_takes_files_and_only_so_many_bytes_and_each_program_has_its_own():
    assert errno_of("open('/new', 'w')") == errno.EROFS
    assert errno_of("open(os.__file__ + '.new', 'w')") == errno.EROFS
    assert errno_of("[open(name, 'wb').write(bytes(30 * 2**20)) for name in 'abc']") == errno.ENOSPC
    assert errno_of("open('a')") == errno.ENOENT


def test_the_limit_on_processes_binds_root_too_and_is_each_sandboxs_own():
    code = """
import os, time
for count in range(40):
    try:
        if not os.fork(): time.sleep(5); os._exit(0)
    except BlockingIOError: break
time.sleep(0.3)
print(count)"""
    with ThreadPoolExecutor(2) as threads:
        counts = {int(execution.stdout) for execution in threads.map(run_python, [code] * 2)}
    assert counts in ({14}, {15})  # the first process counts too, unless it is root's


def test_memory_is_limited_for_one_process_and_for_all_together():
    assert "MemoryError" in run_python("b'x' * 150 * 2**20", memory_mb=100).stderr
    assert run_python("b'x' * 40 * 2**20", memory_mb=100).failure == ""
    code = "import os, time; os.fork(); os.fork(); held = b'x' * 40 * 2**20; time.sleep(5)"
    assert run_python(code, memory_mb=100).failure == "memory limit"


@pytest.mark.parametrize(
    "call", ["os.unshare(os.CLONE_NEWUSER)", "os.memfd_create('')", "socket.socket(16, 2)"]
)
def test_calls_that_get_round_the_limits_are_refused(call):
    assert errno_of(call) == errno.ENOSYS


@pytest.mark.parametrize(
    ("code", "failure"),
    [
        ("for _ in range(10**9): pass", "time limit"),
        ("import os, time; os.close(1); os.close(2); time.sleep(20)", "time limit"),
        ("import os; os.kill(os.getpid(), 19)", "time limit"),
        ("for _ in range(20): print('x' * 2**20)", "output limit"),
        ("import os; os.kill(os.getpid(), 9)", "exit status 137"),
        ("import sys; sys.exit('bwrap: Creating new namespace failed')", "exit status 1"),
        ("'\ud800' \0", "exit status 1"),
    ],
)
def test_what_a_program_does_is_its_own_failure_and_no_error(code, failure):
    assert run_python(code, timeout=0.3 if failure == "time limit" else 6).failure == failure


def test_waiting_for_a_core_does_not_count_as_a_programs_time():
    core = min(os.sched_getaffinity(0))
    code = f"""
import os, time
os.sched_setaffinity(0, [{core}])
end = time.monotonic() + 1.5
while time.monotonic() < end: pass"""
    with ThreadPoolExecutor(6) as threads:  # each gets a sixth of the core at most
        failures = list(threads.map(lambda _: run_python(code, timeout=1).failure, range(6)))
    assert failures == [""] * 6
    assert run_python(code, timeout=10, deadline=time.monotonic() + 0.3).failure == "time limit"


@pytest.mark.parametrize("ending", ["", "time.sleep(60)"])
def test_no_process_outlives_its_program(daemon, ending):
    name, code = daemon
    assert run_python(code + ending, timeout=0.5).failure == ("time limit" if ending else "")
    assert processes_named(name) == []


def test_no_process_outlives_a_caller_that_is_killed(daemon):
    name, code = daemon
    code += "time.sleep(60)"
    script = f"from megarl.sandbox.untrusted import run_python; run_python({code!r}, timeout=60)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as caller:
        wait_until(lambda: len(processes_named(name)) == 2)
        caller.send_signal(signal.SIGKILL)
    wait_until(lambda: not processes_named(name))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "apt-get install bubblewrap"),
        ("echo bwrap: No permissions >&2; exit 1", "No permissions.*Docker"),
    ],
)
def test_without_a_working_bubblewrap_nothing_runs(tmp_path, monkeypatch, script, message):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    bubblewrap.check.cache_clear()
    with pytest.raises(SandboxError, match=message):
        run_python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_a_mock_sandbox_fusion_server_is_retried_and_its_faults_are_errors(monkeypatch):
    monkeypatch.setattr(fusion, "_RETRY_PAUSES", (0, 0))
    with sandbox_fusion_server.serve() as server:
        server.faults += [lambda: (504, {})] * 2
        assert run_python("print(input())", "a", sandbox_fusion_url=server.url + "/run_code") == Execution(
            "a\n"
        )
        assert run_python("exit(1)", sandbox_fusion_url=server.url).failure == "exit status 1"

        server.faults += [
            lambda: (200, {"status": "SandboxError", "message": "full", "run_result": None})
        ] * 3
        with pytest.raises(SandboxError, match=r"ran no program.*full"):
            run_python("", sandbox_fusion_url=server.url)

        released = threading.Event()
        server.faults.append(lambda: (released.wait(30) and 200, {}))
        late = run_python("", sandbox_fusion_url=server.url, deadline=time.monotonic() + 0.1)
        released.set()
        assert late.failure == "time limit"
