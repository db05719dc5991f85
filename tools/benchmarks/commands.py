"""Runs `megarl train` for the benchmarks, and sums up its metrics."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

RECIPE = str(Path(__file__).parents[2] / "recipes" / "cpu" / "benchmark.yaml")


def train(*overrides: str, recipe: str = RECIPE) -> list[dict[str, float]]:
    """Runs `megarl train`, and returns the metrics of each step."""
    with tempfile.TemporaryDirectory() as run:
        return train_in(Path(run), recipe, *overrides)


def train_in(run: Path, recipe: str, *overrides: str) -> list[dict[str, float]]:
    subprocess.run(_command(run, recipe, *overrides), check=True, stdout=sys.stderr)
    return _read_metrics(run)


def startup_seconds() -> float:
    """Returns the time from the command to its first step: until that is logged, less what it took."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        metrics = run / "metrics.jsonl"
        command = _command(run, RECIPE, "run.steps=1", "rollout.max_new_tokens=2")
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.05)
            seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return seconds - _read_metrics(run)[0]["time/step"]


def median_and_range(values: Iterable[float], form: str = ".2f") -> str:
    values = sorted(values)
    return f"{statistics.median(values):{form}} ({values[0]:{form}} to {values[-1]:{form}})"


def describe_phases(steps: list[dict[str, float]]) -> str:
    return ", ".join(
        f"{phase} {median_and_range(step[f'time/{phase}'] for step in steps)}"
        for phase in ("step", "rollout", "actor", "sync")
    )


def median_step_seconds(steps: list[dict[str, float]]) -> float:
    return statistics.median(step["time/step"] for step in steps)


def mean(steps: list[dict[str, float]], name: str) -> float:
    return statistics.mean(step.get(name, 0.0) for step in steps)


def _command(run: Path, recipe: str, *overrides: str) -> list[str]:
    return [sys.executable, "-m", "megarl", "train", recipe, f"run.dir={run}", *overrides]


def _read_metrics(run: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
