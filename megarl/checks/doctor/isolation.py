"""Runs a check in a process of its own, so that a crash or a hang is a verdict like any other."""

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
    # The import path of a function of the config and a folder. It returns what it measured, or raises.
    function: str
    cure: str
    role: Literal["actor", "rollout", "controller"] = "actor"  # whose variables its process gets
    module: str | None = None  # the optional library that it checks
    gpus: int = 1
    capability: tuple[int, int] = (0, 0)
    on_cpu: bool = True  # whether the piece has a counterpart there
    seconds: float = 600


def run_alone(check: Check, config: Config, folder: Path, seconds: float) -> Finding:
    """Leaves the check's log and files in `folder`, and none of its processes."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    log, answer = folder / "check.log", folder / "answer.txt"
    tether = [sys.executable, "-m", "megarl.cluster.die_with_parent", str(os.getpid())]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*tether, "megarl.checks.doctor.child", check.function, str(answer)],
            env=with_variables(os.environ, _variables(check, config), "cluster.env"),
            stdin=subprocess.PIPE,  # the config may hold secrets, which no file or argument should
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        process.communicate(pickle.dumps(config), timeout=seconds)
        hung = False
    except subprocess.TimeoutExpired:
        hung = True
    finally:
        _end(process)

    if hung:
        detail = f"did not finish within {seconds:g} s. {log_tail(log)}"
    elif process.returncode < 0:
        detail = f"crashed: {signal.strsignal(-process.returncode)}. {log_tail(log)}"
    elif not answer.exists():
        detail = f"exited with status {process.returncode} and no result. {log_tail(log)}"
    elif process.returncode:
        detail = f"{answer.read_text(encoding='utf-8')}\nIts log is {log}"
    else:
        return Finding("ok", check.name, answer.read_text(encoding="utf-8"))
    return Finding("FAILED", check.name, detail, check.cure)


def _variables(check: Check, config: Config) -> dict[str, str]:
    if check.role == "controller":
        return {}
    colocated = config.model_copy(deep=True)
    colocated.cluster.colocate = True  # which is when an engine has the memory saver
    own = role_env(colocated, check.role, os.environ, on_gpu=True)
    return own | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def _end(process: subprocess.Popen[bytes]) -> None:
    descendants = []
    if process.poll() is None:
        # Ray and the engines start sessions of their own, which the signal to the group does not reach.
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGUSR2)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STACK_DUMP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
