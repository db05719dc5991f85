"""Validation counts a failed grading as a wrong answer.

Left out, it would raise the score: the responses that make a grader fail are mostly bad ones.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from megarl.batch import Batch


def has_failed(batch: Batch) -> Tensor:
    """The rows that were to be graded, and have no reward."""
    return ~batch.reward.isfinite() & (batch.loss_multiplier > 0)


def wrong_score(scores: Iterable[float]) -> float:
    """What a wrong answer gets: 0, or the lowest of these scores if that is lower."""
    return min([0.0, *filter(math.isfinite, scores)])


def with_failures_wrong(batch: Batch) -> Batch:
    """Failed rows get the wrong score of their task and data source, as reward and in each component."""
    failed = has_failed(batch)
    reward, components = batch.reward.clone(), {name: own.clone() for name, own in batch.components.items()}
    sources = list(zip(batch.task, batch.data_source, strict=True))
    for source in {sources[row] for row in failed.nonzero().flatten().tolist()}:
        rows = torch.tensor([own == source for own in sources])
        has_graded_rows = reward[rows].isfinite().any()
        for column in (reward, *components.values()):
            if column[rows].isfinite().any() or not has_graded_rows:  # else another source's component
                column[rows & failed] = wrong_score(column[rows].tolist())
    return batch.replace(reward=reward, components=components)
