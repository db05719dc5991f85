"""The metrics of a validation: rewards, lengths and pass@k.

pass@k is the chance that at least one of k samples of a problem is right. Identical rows are one problem.

Unlike training, validation counts a failed grading as a wrong answer. Leaving such samples out would raise
the score, because the responses that make a reward function fail are mostly bad ones.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megarl.algorithms.objectives import MetricGroup
from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.metrics.batch_metrics import (
    ColumnSum,
    grading_failed,
    only_finite,
    outcome_columns,
    outcome_metrics,
    rows_by_task,
    sum_columns,
)


def validation_metrics(batch: Batch, metric_groups: MetricGroup = MetricGroup.ALL) -> dict[str, float]:
    """Returns the metrics of the whole batch, of each task and, if there are several, of each data source."""
    batch = join_episodes(batch)
    has_rewards = MetricGroup.REWARDS in metric_groups
    scored = score_failures_as_wrong(batch)
    correct = correctness(scored)
    columns = outcome_columns(scored, metric_groups)
    # A task with more samples a prompt is measured more exactly, but counts no more in a mean.
    _, group_of_row, sizes = batch.group.unique(return_inverse=True, return_counts=True)
    weights = max(sizes.tolist(), default=1) / sizes[group_of_row].double()
    problems = _problem_of_row(batch)
    metrics: dict[str, float] = {}
    for prefix, rows in _rows_by_prefix(batch).items():
        sums = {name: _weighted_sum(column[rows], weights[rows]) for name, column in columns.items()}
        if has_rewards:  # `scored` no longer shows the failures
            sums |= sum_columns({"grading_failed": grading_failed(batch)}, rows)
        metrics |= outcome_metrics(sums, reward_prefix=prefix, other_prefix=prefix)
        if has_rewards:
            metrics |= {f"{prefix}pass@{k}": rate for k, rate in _pass_at_k(problems[rows], correct[rows])}
    return only_finite(metrics)


def score_failures_as_wrong(batch: Batch) -> Batch:
    """Gives each sample whose grading failed the score of a wrong answer, as reward and in each component.

    That score is 0, or the lowest score of the same task and data source if that is negative.
    """
    failed = grading_failed(batch)
    reward = batch.reward.clone()
    components = {name: column.clone() for name, column in batch.components.items()}
    for in_source in _data_source_masks(batch):
        has_graded_rows = reward[in_source].isfinite().any()
        for column in (reward, *components.values()):
            scores = column[in_source & column.isfinite()].tolist()
            # A component that none of the source's graded rows has belongs to another source.
            if scores or not has_graded_rows:
                column[in_source & failed] = min([0.0, *scores])
    return batch.replace(reward=reward, components=components)


def correctness(batch: Batch) -> Tensor:
    """Returns 1 for each row that is right, 0 for each that is wrong, and NaN where that is unknown.

    A row is right if its `accuracy` or `acc` component, or failing that its reward, is at least 1. Nothing is
    known of a data source that has no such component and has rewards other than -1, 0 and 1.
    """
    accuracy = torch.full_like(batch.reward, math.nan)
    for name in ("acc", "accuracy"):
        if name in batch.components:
            column = batch.components[name]
            accuracy = column.where(column.isfinite(), accuracy)
    score = accuracy.where(accuracy.isfinite(), batch.reward)
    correct = (score >= 1).double().where(score.isfinite(), math.nan)
    for in_source in _data_source_masks(batch):
        rewards = set(batch.reward[in_source & batch.reward.isfinite()].tolist())
        if not accuracy[in_source].isfinite().any() and not rewards <= {-1, 0, 1}:
            correct[in_source] = math.nan
    return correct


def _weighted_sum(values: Tensor, weights: Tensor) -> ColumnSum:
    known = values.isfinite()
    return ColumnSum(float((values * weights)[known].sum()), float(weights[known].sum()))


def _problem_of_row(batch: Batch) -> Tensor:
    """Numbers the problems. Identical validation rows have one `prompt_index`, though a group each."""
    indices = batch.prompt_index.where(batch.prompt_index >= 0, -1 - batch.group).tolist()
    numbers: dict[tuple[str, str, int], int] = {}
    keys = zip(batch.task, batch.data_source, indices, strict=True)
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], dtype=torch.int64)


def _data_source_masks(batch: Batch) -> Iterator[Tensor]:
    """Yields a boolean mask over the rows for each data source of each task."""
    row_sources = list(zip(batch.task, batch.data_source, strict=True))
    for source in set(row_sources):
        yield torch.tensor([row_source == source for row_source in row_sources])


def _rows_by_prefix(batch: Batch) -> dict[str, Tensor]:
    """Maps each prefix of metric names, such as "task/math/val/gsm8k/", to the indices of its rows."""
    subsets = {}
    for task_prefix, rows in rows_by_task(batch).items():
        subsets[f"{task_prefix}val/"] = rows
        sources = [batch.data_source[row] for row in rows.tolist()]
        if len(set(sources)) > 1:
            for source in sorted(set(sources)):
                in_source = [name == source for name in sources]
                subsets[f"{task_prefix}val/{source or 'unnamed'}/"] = rows[in_source]
    return subsets


def _pass_at_k(problem: Tensor, correct: Tensor) -> Iterator[tuple[int, float]]:
    """Yields k and the unbiased estimate of pass@k, for powers of 2 up to the samples that all have."""
    _, index, sizes = problem.unique(return_inverse=True, return_counts=True)
    samples = min(sizes.tolist(), default=0)
    if samples < 2:
        return
    graded_counts = index[correct.isfinite()].bincount(minlength=len(sizes)).tolist()
    wrong_counts = index[correct == 0].bincount(minlength=len(sizes)).tolist()
    prompts = [(n, wrong) for n, wrong in zip(graded_counts, wrong_counts, strict=True) if n]
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        if k <= max(graded_counts):
            all_wrong = [math.comb(wrong, min(k, n)) / math.comb(n, min(k, n)) for n, wrong in prompts]
            yield k, 1 - sum(all_wrong) / len(all_wrong)
