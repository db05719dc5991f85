"""The gap between the engine's log-probs and the trainer's, over the tokens for which both are known."""

import math

import torch
from torch import Tensor

from megarl.batch import Batch, Ragged
from megarl.metrics.batch_metrics import rows_by_task


def row_gaps(batch: Batch, trainer_logprobs: Ragged) -> Tensor:
    """Each row's mean absolute gap; NaN where there is no such token."""
    sums, counts = _sums_and_counts(batch, trainer_logprobs)
    return sums / counts


def gap_metrics(batch: Batch) -> dict[str, float]:
    if "old_logprobs" not in batch:
        return {}
    sums, counts = _sums_and_counts(batch, batch.old_logprobs)
    return {
        f"{prefix}rollout/logprob_gap": float(sums[rows].sum() / counts[rows].sum())
        for prefix, rows in rows_by_task(batch).items()
        if counts[rows].any()
    }


def _sums_and_counts(batch: Batch, trainer_logprobs: Ragged) -> tuple[Tensor, Tensor]:
    """Row by row, as a temporary of the batch's size would take gigabytes."""
    sums, counts = [], []
    for engine, trainer in zip(batch.logprobs.rows(), trainer_logprobs.rows(), strict=True):
        gaps = (engine - trainer).abs_()
        counts.append(int(gaps.lt(math.inf).count_nonzero()))
        sums.append(float(gaps.nan_to_num_(0, 0, 0).sum(dtype=torch.float64)))
    return torch.tensor(sums, dtype=torch.float64), torch.tensor(counts, dtype=torch.int64)
