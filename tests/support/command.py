"""`megarl train` in a process of its own, and the processes that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil


class Command:
    def __init__(self, folder, *overrides, launcher=(), recipe="recipe.yaml"):
        self.run, self.output = folder / "run", folder / "output.txt"
        (folder / "recipe.yaml").write_text("")
        self.seen = set()
        train = [*launcher, sys.executable, "-m", "megarl", "train", recipe, f"run.dir={self.run}"]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*train, *overrides],
                cwd=folder,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
                preexec_fn=lambda: signal.signal(
                    signal.SIGINT, signal.SIG_DFL
                ),  # a background job ignores it
            )

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, self.output.read_text()
            time.sleep(0.002)
        self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))

    def until_step(self, step):
        self.until((self.run / "rollouts" / f"step_{step:06}.parquet").exists)

    def writers(self, name):
        """The processes whose output goes to the log of that name, oldest first."""
        log = self.run / "logs" / f"{name}.log"
        found = [p for p in filter(_running, self.seen) if Path(f"/proc/{p.pid}/fd/1").resolve() == log]
        return sorted(found, key=psutil.Process.create_time)

    def listeners(self):
        sockets = (socket for p in filter(_running, self.seen) for socket in p.net_connections())
        return {(s.laddr.ip.removeprefix("::ffff:"), s.laddr.port) for s in sockets if s.status == "LISTEN"}

    def end(self, signal_number=None):
        """The exit status and the output, once no process of the run is left."""
        if signal_number == signal.SIGINT:  # a terminal sends it to the whole process group
            os.killpg(self.process.pid, signal_number)
        elif signal_number:
            self.process.send_signal(signal_number)
        status = self.process.wait(timeout=600)
        watched = self.seen
        if signal_number == signal.SIGKILL:  # Ray's agents spend a minute trying to report the death
            watched = {p for p in self.seen if _running(p) and not p.name().endswith("Agent")}
        assert not survivors(watched, 20 if signal_number == signal.SIGKILL else 5)
        return status, self.output.read_text()


def survivors(processes, seconds):
    deadline = time.monotonic() + seconds
    while any(map(_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return list(filter(_running, processes))


def _running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
