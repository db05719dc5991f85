"""Reads what the report needs from one run folder or rollout file, a step at a time."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megarl.analysis.finding_runs import is_run, run_of
from megarl.analysis.mask_statistics import MaskStatistics, difficulty_by_group
from megarl.analysis.replay import scored_steps
from megarl.analysis.report.excerpts import choose_samples
from megarl.analysis.samples import SampleSummary, summarize_batch, summarize_stored_file
from megarl.batch.rollout_files import rollout_files
from megarl.metrics.batch_metrics import batch_metrics, logprob_gap_metrics
from megarl.metrics.loggers import read_metrics
from megarl.runs.history import ConfigHistory, read_history

# A step that the page shows gets at least this much space. A long run therefore shows only some steps.
_MIN_BYTES_PER_STEP = 10_000
_VALIDATION_SHARE = 1 / 3  # of a run's space on the page


@dataclass
class RunSummary:
    path: Path
    history: ConfigHistory | None  # None for a rollout file, and for a run that never stored its config
    metrics: list[dict[str, float]] = field(default_factory=list)
    length_counts: list[Counter[int]] = field(default_factory=list)  # each step's histogram of lengths
    mask_statistics: MaskStatistics = field(default_factory=MaskStatistics)
    # All samples of the latest validation. For a rollout file, its last step counts as one.
    last_validation: list[SampleSummary] = field(default_factory=list)
    # The samples that the page shows, under the keys "training" and "validation".
    shown_samples: dict[str, list[SampleSummary]] = field(default_factory=dict)

    def add_training_step(self, samples: list[SampleSummary]) -> None:
        self.length_counts.append(Counter(sample.length for sample in samples if sample.length))
        self.mask_statistics.add_step(samples, difficulty_by_group(samples))


def summarize_run(path: Path, sample_bytes: int, difficulty_key: str) -> RunSummary:
    """`sample_bytes` is the space that the page has for this run's samples."""
    if not is_run(path):
        return _summarize_rollout_file(path, sample_bytes, difficulty_key)
    run = RunSummary(path, read_history(path) if run_of(path) else None, read_metrics(path))
    validation_files = rollout_files(path / "validation") if (path / "validation").is_dir() else []
    validation_bytes = int(sample_bytes * _VALIDATION_SHARE) if validation_files else 0
    for split, files, split_bytes in (
        ("training", rollout_files(path), sample_bytes - validation_bytes),
        ("validation", validation_files, validation_bytes),
    ):
        shown = set(_evenly_spaced(files, split_bytes))
        for file in files:
            if split == "validation" and file not in shown and file != files[-1]:
                continue
            with suppress(FileNotFoundError):  # a run that is still going may delete its old rollouts
                samples = summarize_stored_file(file, difficulty_key, texts=file in shown)
                if split == "training":
                    run.add_training_step(samples)
                else:
                    run.last_validation = samples
                if file in shown:
                    chosen = choose_samples(samples, split_bytes // len(shown))
                    run.shown_samples.setdefault(split, []).extend(chosen)
    return run


def _summarize_rollout_file(path: Path, sample_bytes: int, difficulty_key: str) -> RunSummary:
    """A file has no `metrics.jsonl`, and may have no masks or advantages, so all those are computed here."""
    run = RunSummary(path, history=None)
    samples_by_step = []
    for step, batch, config in scored_steps(path):
        samples = summarize_batch(batch, step.step, difficulty_key, texts=bool(sample_bytes))
        run.metrics.append({"step": step.step} | batch_metrics(batch, config) | logprob_gap_metrics(batch))
        run.add_training_step(samples)
        run.last_validation = samples
        if sample_bytes:
            # The number of steps is not known yet, so this keeps the most that the step could get.
            most_bytes = max(_MIN_BYTES_PER_STEP, sample_bytes // len(run.metrics))
            samples_by_step.append(choose_samples(samples, most_bytes))
    shown = _evenly_spaced(samples_by_step, sample_bytes)
    run.shown_samples["training"] = [
        sample for samples in shown for sample in choose_samples(samples, sample_bytes // len(shown))
    ]
    return run


def _evenly_spaced[T](steps: list[T], max_bytes: int) -> list[T]:
    """Picks as many steps as there is space for, including the first and the last."""
    if not max_bytes:
        return []
    count = min(max(2, max_bytes // _MIN_BYTES_PER_STEP), len(steps))
    return [steps[round(index)] for index in np.linspace(0, len(steps) - 1, count)]
