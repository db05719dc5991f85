"""Reads what the report shows of one run folder or rollout file."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megarl.analysis.finding_runs import is_run, run_of
from megarl.analysis.mask_statistics import Hidden, group_levels
from megarl.analysis.replay import scored_steps
from megarl.analysis.report.excerpts import choose
from megarl.analysis.samples import Sample, batch_samples, stored_samples
from megarl.batch.rollout_files import rollout_files
from megarl.metrics.batch_metrics import batch_metrics, logprob_gap_metrics
from megarl.metrics.loggers import read_metrics
from megarl.runs.history import ConfigHistory, read_history

_STEP_BYTES = 10_000  # the least that is worth showing of a step; a long run shows fewer steps instead
_VALIDATION_SHARE = 1 / 3  # of a run's room on the page


@dataclass
class Run:
    path: Path
    history: ConfigHistory | None  # None for a rollout file, and for a run that never got going
    metrics: list[dict[str, float]] = field(default_factory=list)
    lengths: list[Counter[int]] = field(default_factory=list)  # of the responses, for each step
    hidden: Hidden = field(default_factory=Hidden)
    last_validation: list[Sample] = field(default_factory=list)  # all its samples; of a file, its last step's
    shown: dict[str, list[Sample]] = field(default_factory=dict)  # of `training` and of `validation`

    def count(self, samples: list[Sample]) -> None:
        self.lengths.append(Counter(sample.length for sample in samples if sample.length))
        self.hidden.add(samples, group_levels(samples))


def read_run(path: Path, sample_bytes: int, difficulty_key: str) -> Run:
    """`sample_bytes` is its room for texts on the page."""
    if not is_run(path):
        return _read_file(path, sample_bytes, difficulty_key)
    run = Run(path, read_history(path) if run_of(path) else None, read_metrics(path))
    validations = rollout_files(path / "validation") if (path / "validation").is_dir() else []
    validation_bytes = int(sample_bytes * _VALIDATION_SHARE) if validations else 0
    for split, files, room in (
        ("training", rollout_files(path), sample_bytes - validation_bytes),
        ("validation", validations, validation_bytes),
    ):
        shown = set(_spaced(files, room))
        for file in files if split == "training" else [f for f in files if f in shown or f == files[-1]]:
            with suppress(FileNotFoundError):  # a run in progress prunes its rollouts
                samples = stored_samples(file, difficulty_key, texts=file in shown)
                if split == "training":
                    run.count(samples)
                else:
                    run.last_validation = samples
                if file in shown:
                    run.shown.setdefault(split, []).extend(choose(samples, room // len(shown)))
    return run


def _read_file(path: Path, sample_bytes: int, difficulty_key: str) -> Run:
    run, steps = Run(path, None), []
    for step, batch, config in scored_steps(path):
        samples = batch_samples(batch, step.step, difficulty_key, texts=bool(sample_bytes))
        run.metrics.append({"step": step.step} | batch_metrics(batch, config) | logprob_gap_metrics(batch))
        run.count(samples)
        run.last_validation = samples
        if sample_bytes:
            steps.append(
                choose(samples, max(_STEP_BYTES, sample_bytes // len(run.metrics)))
            )  # more may follow
    shown = _spaced(steps, sample_bytes)
    run.shown["training"] = [sample for step in shown for sample in choose(step, sample_bytes // len(shown))]
    return run


def _spaced[T](steps: list[T], room: int) -> list[T]:
    """As many as are worth showing in so many bytes, with the first and the last."""
    count = min(max(2, room // _STEP_BYTES), len(steps)) if room else 0
    return [steps[round(place)] for place in np.linspace(0, len(steps) - 1, count)]
