"""Computes the masks and advantages of stored rollouts again, without a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.algorithms import add_advantages, apply_mask, check_plugins
from megarl.analysis.metrics import row_facts, summarize
from megarl.batch import Batch
from megarl.batch.files import read_rollouts
from megarl.batch.reasons import reason_names
from megarl.config import load_config
from megarl.errors import InputError


@dataclass(frozen=True)
class Replay:
    steps: int
    rows: list[dict[str, Any]]  # in file order
    metrics: dict[str, float]


def replay_rollouts(path: Path, overrides: Sequence[str] = (), keep_rows: bool = True) -> Replay:
    """Replays under the config of the run that `path` belongs to, if any, after the overrides."""
    config = load_config(_run_config(path), overrides)
    check_plugins(config)
    rows: dict[int, dict[str, Any]] = {}
    facts = []
    for step in read_rollouts(path):
        try:
            batch = add_advantages(apply_mask(step.batch, config), config)
        except InputError as error:
            raise InputError(f"{path}{f', step {step.step}' if step.step else ''}: {error}") from None
        facts.append(row_facts(batch, config))
        if keep_rows:
            rows.update(zip(step.rows, _describe_rows(batch), strict=True))
    return Replay(len(facts), [rows[place] for place in range(len(rows))], summarize(facts))


def _run_config(path: Path) -> Path | None:
    path = path.resolve()
    folder = path if path.is_dir() else path.parent
    runs = [path] + ([folder.parent] if folder.name == "rollouts" else [])
    return next((run / "config.yaml" for run in runs if (run / "config.yaml").is_file()), None)


def _describe_rows(batch: Batch) -> list[dict[str, Any]]:
    advantages = batch.advantage if "advantage" in batch else batch.token_advantages
    rows = zip(batch.sample_mask.tolist(), advantages.tolist(), reason_names(batch.reasons), strict=True)
    return [{"sample_mask": mask, "advantage": value, "reasons": reasons} for mask, value, reasons in rows]
