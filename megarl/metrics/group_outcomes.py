"""How each group of a step turned out, for its prompt's history."""

import numpy as np
import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.batch.mask_reasons import Reason
from megarl.metrics.validation_metrics import correctness

_LIMITS = Reason.TRUNCATED.value | Reason.OUT_OF_TURNS.value


def group_outcomes(batch: Batch) -> dict[str, np.ndarray]:
    """Returns the ids of a masked batch's groups, as `group`, and their `OUTCOMES`. NaN means unknown.

    A sample that is masked only for reaching a limit still counts in the pass rate. Otherwise, one right
    answer beside seven filtered ones would retire a hard prompt. A group with no unmasked sample has none.
    """
    batch = join_episodes(batch)
    groups, group_of_row = batch.group.unique(return_inverse=True)

    def mean(values: Tensor, rows: Tensor) -> Tensor:
        totals = torch.zeros(len(groups), dtype=torch.float64)
        totals.index_add_(0, group_of_row[rows], values[rows].double())
        return totals / group_of_row[rows].bincount(minlength=len(groups))

    has_unmasked = torch.isin(batch.group, batch.group[batch.reasons == 0])
    generated = batch.response_ids.lengths > 0
    columns = {
        "group": groups,
        "pass_rate": mean(correctness(batch), has_unmasked & (batch.reasons & ~_LIMITS == 0)),
        "response_length": mean(batch.response_ids.lengths, generated),
        "truncated_fraction": mean(batch.truncated, generated),
    }
    return {name: column.numpy() for name, column in columns.items()}


def tasks_without_correctness(batch: Batch) -> set[str]:
    """Returns the tasks with unmasked samples whose rewards do not say whether they are right."""
    unknown = (batch.reasons == 0) & correctness(batch).isnan()
    return {batch.task[row] for row in unknown.nonzero().flatten().tolist()}
