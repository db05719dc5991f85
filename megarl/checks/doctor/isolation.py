"""Runs a check in its own process, so that a crash or a hang is reported like any other failure."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from megarl.checks.finding import Finding
from megarl.cluster.role_variables import role_env
from megarl.cluster.worker_group import log_tail
from megarl.config import Config
from megarl.utils.env_references import with_variables

_STACK_DUMP_SECONDS = 2


@dataclass(frozen=True)
class Check:
    name: str
    # As `module:function`. It takes the config and a scratch folder, and returns what it measured or raises.
    function: str
    hint: str  # how to fix a failure
    role: Literal["actor", "rollout", "controller"] = "actor"  # whose environment variables it runs with
    library: str | None = None  # an optional module, without which the check is skipped
    gpus: int = 1
    capability: tuple[int, int] = (0, 0)  # the lowest compute capability that it runs on
    on_cpu: bool = True  # whether it can also run on a CPU
    timeout: float = 600  # seconds


def run_in_subprocess(check: Check, config: Config, folder: Path, timeout: float) -> Finding:
    """The check's log and files stay in `folder`. All of its processes are ended."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    log = folder / "check.log"
    result_file = folder / "answer.txt"
    die_with_parent = [sys.executable, "-m", "megarl.cluster.die_with_parent", str(os.getpid())]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*die_with_parent, "megarl.checks.doctor.child", check.function, str(result_file)],
            env=with_variables(os.environ, _role_variables(check, config), "cluster.env"),
            stdin=subprocess.PIPE,  # the config may hold secrets, so it goes in no file or argument
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        process.communicate(pickle.dumps(config), timeout=timeout)
        hung = False
    except subprocess.TimeoutExpired:
        hung = True
    finally:
        _kill_process_tree(process)

    if hung:
        detail = f"did not finish within {timeout:g} s. {log_tail(log)}"
    elif process.returncode < 0:
        detail = f"crashed: {signal.strsignal(-process.returncode)}. {log_tail(log)}"
    elif not result_file.exists():
        detail = f"exited with status {process.returncode} and no result. {log_tail(log)}"
    elif process.returncode:
        detail = f"{result_file.read_text(encoding='utf-8')}\nThe log is in {log}"
    else:
        return Finding("ok", check.name, result_file.read_text(encoding="utf-8"))
    return Finding("FAILED", check.name, detail, check.hint)


def _role_variables(check: Check, config: Config) -> dict[str, str]:
    if check.role == "controller":
        return {}
    colocated = config.updated({"cluster.colocate": True})  # only colocated engines use the memory saver
    variables = role_env(colocated, check.role, os.environ, on_gpu=True)
    return variables | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def _kill_process_tree(process: subprocess.Popen[bytes]) -> None:
    descendants = []
    if process.poll() is None:
        # Ray and the engines start sessions of their own, which the signal to the group does not reach.
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGUSR2)  # makes the check print its stack
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STACK_DUMP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
