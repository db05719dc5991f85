"""Reads what the report needs from one run folder or rollout file, a step at a time."""

import math
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from megarl.analysis.finding_runs import is_run, run_of
from megarl.analysis.mask_statistics import MaskStatistics, difficulty_by_group
from megarl.analysis.replay import scored_steps
from megarl.analysis.report.sample_cards import CardMaker, batch_rows, stored_rows
from megarl.analysis.report.sample_selection import SampleSelection
from megarl.analysis.samples import SampleSummary, summarize_batch, summarize_stored_file
from megarl.batch.rollout_files import rollout_files
from megarl.metrics.batch_metrics import batch_metrics, logprob_gap_metrics
from megarl.metrics.loggers import read_metrics
from megarl.runs.history import ConfigHistory, read_history
from megarl.utils.files import by_step

_VALIDATION_SHARE = 1 / 3  # of a run's space on the page


@dataclass
class RunSummary:
    path: Path
    history: ConfigHistory | None  # None for a rollout file, and for a run that never stored its config
    metrics: list[dict[str, float]] = field(default_factory=list)  # only finite numbers
    length_counts: list[Counter[int]] = field(default_factory=list)  # each step's histogram of lengths
    mask_statistics: MaskStatistics = field(default_factory=MaskStatistics)
    # All samples of the latest validation. For a rollout file, its last step counts as one.
    last_validation: list[SampleSummary] = field(default_factory=list)
    # The samples for the page, under the keys "training" and "validation".
    selections: dict[str, SampleSelection] = field(default_factory=dict)

    def add_training_step(self, samples: list[SampleSummary]) -> None:
        self.length_counts.append(Counter(sample.length for sample in samples if sample.length))
        self.mask_statistics.add_step(samples, difficulty_by_group(samples))

    def add_validation(self, samples: list[SampleSummary]) -> None:
        self.last_validation = samples


def summarize_run(path: Path, sample_bytes: int, difficulty_key: str) -> RunSummary:
    """`sample_bytes` is the space that the page has for this run's samples. With 0, no text is read."""
    cards = CardMaker(_tokenizer_file(run_of(path)))
    if not is_run(path):
        return _summarize_rollout_file(path, sample_bytes, cards, difficulty_key)
    metrics = [_only_numbers(step) for step in read_metrics(path)]
    run = RunSummary(path, read_history(path) if run_of(path) else None, metrics)

    def read(
        split: str, files: list[Path], max_bytes: int, add: Callable[[list[SampleSummary]], None]
    ) -> int:
        """Counts every step, reads the texts of some, and returns how much of `max_bytes` those take."""
        selection = SampleSelection(max_bytes, cards)
        file_of_step = {}
        for file in files:
            with suppress(FileNotFoundError):  # a run that is still going may delete its old rollouts
                if samples := summarize_stored_file(file, difficulty_key):
                    add(samples)
                    selection.count(samples)
                    file_of_step[samples[0].step] = file
        if sample_bytes and file_of_step:
            run.selections[split] = selection
            for file in map(file_of_step.__getitem__, selection.steps_to_read()):
                with suppress(FileNotFoundError):
                    selection.offer(summarize_stored_file(file, difficulty_key), stored_rows(file))
        return min(selection.size, max_bytes)

    validations = list(by_step(path / "validation", ".parquet").values())
    validations = validations if sample_bytes else validations[-1:]
    used = read("validation", validations, int(sample_bytes * _VALIDATION_SHARE), run.add_validation)
    read("training", rollout_files(path), sample_bytes - used, run.add_training_step)
    return run


def _summarize_rollout_file(
    path: Path, sample_bytes: int, cards: CardMaker, difficulty_key: str
) -> RunSummary:
    """A file has no `metrics.jsonl`, and may have no masks or advantages, so all those are computed here."""
    run = RunSummary(path, history=None)
    selection = run.selections["training"] = SampleSelection(sample_bytes, cards)
    for step, batch, config in scored_steps(path):
        samples = summarize_batch(batch, step.step, difficulty_key)
        run.metrics.append({"step": step.step} | batch_metrics(batch, config) | logprob_gap_metrics(batch))
        run.add_training_step(samples)
        run.add_validation(samples)
        if sample_bytes:
            selection.count(samples)
            selection.offer(samples, batch_rows(batch))
    return run


def _tokenizer_file(run: Path | None) -> Path | None:
    """Looks in the run's checkpoints, and then in the model's folder. A report downloads nothing."""
    if run is None:
        return None
    folders = [checkpoint / "huggingface" for checkpoint in by_step(run / "checkpoints").values()]
    folders.append(Path(str(read_history(run).latest.model.path)))
    files = (folder / "tokenizer.json" for folder in folders)
    return next(filter(os.path.isfile, files), None)  # `Path.is_file` raises in another user's folder


def _only_numbers(step: dict[str, float]) -> dict[str, float]:
    return {
        name: value for name, value in step.items() if isinstance(value, int | float) and math.isfinite(value)
    }
