"""Runs a CPU recipe, and prints the memory of its first actor rank and the sizes of checkpoints and syncs.

`python -m tools.benchmarks.trainer_cost cpu/lora [key=value ...]`
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from megarl.metrics.loggers import read_metrics


def peak_bytes(controller: int, log: Path) -> int:
    """Returns the peak resident memory of the process that writes this log, or 0 if there is none."""
    with suppress(psutil.Error):
        for process in psutil.Process(controller).children(recursive=True):
            with suppress(OSError, IndexError):  # it has ended
                if Path(f"/proc/{process.pid}/fd/1").readlink() == log:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    return 0


def measure(arguments: list[str], run: Path) -> dict[str, object]:
    peak_before_save = peak = 0
    with subprocess.Popen([sys.executable, "-m", "megarl", "train", *arguments, f"run.dir={run}"]) as command:
        while command.poll() is None:
            peak = max(peak, peak_bytes(command.pid, run / "logs" / "actor-0.log"))
            if not any(run.glob("checkpoints/step_*")):
                peak_before_save = peak
            time.sleep(0.5)
    if command.returncode:
        sys.exit(command.returncode)
    steps = read_metrics(run)

    def values(name: str) -> list[float]:
        return [step[name] for step in steps if step.get(name)]

    return {
        "peak bytes before the first checkpoint": peak_before_save,
        "peak bytes": peak,
        "checkpoint bytes": sum(
            file.stat().st_size for file in max(run.glob("checkpoints/*")).glob("actor/*")
        ),
        "median sync/bytes": statistics.median(values("sync/bytes")),
        "largest rollout/logprob_gap": max(values("rollout/logprob_gap")),
        "val/reward/accuracy": values("val/reward/accuracy"),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(sys.argv[1:], Path(folder).resolve() / "run"), indent=2))
