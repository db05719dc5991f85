"""Runs a sweep's runs one after the other, and sums them up."""

import logging
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.config.effects import keys_without_effect
from megarl.config.history import read_history
from megarl.config.resume import check_same_training
from megarl.config.sweep import Sweep
from megarl.errors import RunError
from megarl.metrics.loggers import read_metrics

log = logging.getLogger(__name__)

type Cells = Mapping[str, Sequence[Config]]  # by arm and grid point, a config a seed


def run_sweep(cells: Cells) -> bool:
    """Seed by seed, so that an unfinished sweep already compares all arms. False if SIGTERM stopped it."""
    from megarl.controller import runs

    ordered = [pair for seed in zip(*cells.values(), strict=True) for pair in zip(cells, seed, strict=True)]
    pending = [(name, config) for name, config in ordered if _finished_steps(config) is None]
    for name, config in dict(pending).items():
        runs.check(config)
        for key, reason in keys_without_effect(config):
            log.warning("%s: %s has no effect: %s", name, key, reason)
    failed = []
    for number, (name, config) in enumerate(pending, len(ordered) - len(pending) + 1):
        label = f"{name}, seed {config.run.seed}"
        print(f"\nrun {number} of {len(ordered)}: {label}", file=sys.stderr, flush=True)
        try:
            if runs.train(config) < config.run.steps:
                return False
        except RunError as error:  # one arm's divergence must not cost the others their night
            log.warning("%s failed: %s", label, error)
            failed.append(label)
    if failed:
        raise RunError(f"these runs failed, and the same command tries them again: {'; '.join(failed)}")
    return True


def summarize_sweep(sweep: Sweep, cells: Cells) -> list[dict[str, Any]]:
    """For each cell, the mean and the standard deviation over its finished seeds."""
    rows = []
    for name, configs in cells.items():
        finished = {c.run.seed: steps for c in configs if (steps := _finished_steps(c)) is not None}
        metrics = {}
        for kind, metric in [("final", m) for m in sweep.final] + [("mean", m) for m in sweep.mean]:
            series = ([step[metric] for step in steps if metric in step] for steps in finished.values())
            if values := [s[-1] if kind == "final" else statistics.fmean(s) for s in series if s]:
                spread = statistics.stdev(values) if len(values) > 1 else None
                metrics[f"{kind} {metric}"] = {
                    "mean": statistics.fmean(values),
                    "std": spread,
                    "values": values,
                }
        rows.append({"name": name, "seeds": list(finished), "metrics": metrics})
    return rows


def _finished_steps(config: Config) -> list[dict[str, float]] | None:
    """The run's metrics, if it has ended. One that ran under other settings is refused."""
    folder = Path(str(config.run.dir))
    if not (steps := read_metrics(folder)):
        return None
    check_same_training(config, read_history(folder).latest, folder)
    saved = not config.checkpoint.every or not any(folder.glob("checkpoints/*.partial"))
    if steps[-1]["step"] < config.run.steps or not saved:
        return None
    return [step for step in steps if step["step"] <= config.run.steps]
