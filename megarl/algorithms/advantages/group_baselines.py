"""The estimators that compare each sample with the other samples of its prompt: GRPO and its relatives."""

import logging

import torch
from torch import Tensor

from megarl.algorithms.advantages.reward_shaping import overlong_fraction, overlong_penalty
from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import InputError, suggest

log = logging.getLogger(__name__)

_SQUARABLE = 1e100


class Groups:
    """Reduces over the rows that count in each group's baseline, and gives every row its group's result."""

    def __init__(self, group: Tensor, counts: Tensor) -> None:
        self._counts = counts
        self._index = group.unique(return_inverse=True)[1]
        self.size = self.sum(counts.double())

    def sum(self, values: Tensor) -> Tensor:
        totals = torch.zeros_like(values).index_add(0, self._index, values.where(self._counts, 0))
        return totals[self._index]

    def max(self, values: Tensor) -> Tensor:
        counted = values.where(self._counts, -torch.inf)
        return counted.scatter_reduce(0, self._index, counted, "amax", include_self=False)[self._index]

    def center(self, values: Tensor) -> Tensor:
        """Subtracts the group's mean. A row that does not count gets 0."""
        # Shifting makes equal rewards exactly 0. Their own mean could round, and leave a false advantage.
        shifted = values - self.max(values)
        return (shifted - self.sum(shifted) / self.size).where(self._counts, 0)

    def standardize(self, values: Tensor) -> Tensor:
        largest = self.max(values.abs()).double()
        # Squares that overflow would make the whole group's results 0.
        centered = self.center(values / (largest / _SQUARABLE).clamp(min=1).to(values.dtype))
        std = (self.sum(centered.square()) / (self.size - 1).clamp(min=1)).sqrt()
        return centered / (std + 1e-6)


def informative_groups(batch: Batch) -> Tensor:
    """The rows that dynamic sampling keeps: their group's raw rewards differ, and some row of it trains."""
    groups = Groups(batch.group, batch.votes)
    differ = groups.max(batch.reward) > -groups.max(-batch.reward)
    return differ & (groups.sum(batch.sample_mask) > 0)


def grpo(batch: Batch, reward: Tensor, config: Config) -> Tensor:
    return Groups(batch.group, batch.votes).standardize(reward)


def dr_grpo(batch: Batch, reward: Tensor, config: Config) -> Tensor:
    return Groups(batch.group, batch.votes).center(reward)


def rloo(batch: Batch, reward: Tensor, config: Config) -> Tensor:
    groups = Groups(batch.group, batch.votes)
    return groups.center(reward) * groups.size / (groups.size - 1).clamp(min=1)


def gdpo(batch: Batch, reward: Tensor, config: Config) -> Tensor:
    """Normalises each reward component within its group, then sums them. The soft penalty is one more."""
    columns = batch.components | {"score": batch.reward}
    terms: list[tuple[Tensor, Tensor | float]] = [
        (-overlong_fraction(batch, config), overlong_penalty(batch, config))
    ]
    for name, weight in config.algorithm.component_weights.items():
        if name in columns and columns[name].isfinite().any():
            terms.append((columns[name], weight))
        else:
            _report_absent_component(name, batch, config)
    total = torch.zeros_like(reward)
    for values, factor in terms:
        total += factor * Groups(batch.group, batch.votes & values.isfinite()).standardize(values)
    # Each group sums to 0, so the batch's mean is 0. Subtracting a computed one would only add rounding.
    variance = total.square().sum() / (batch.votes.sum() - 1).clamp(min=1)
    return total / (variance + 1e-8).sqrt()


def _report_absent_component(name: str, batch: Batch, config: Config) -> None:
    """Raises if the name looks misspelt or the first step lacks it. Otherwise it may just be rare."""
    graded = batch.reward.isfinite()
    tasks = {task for task, is_graded in zip(batch.task, graded.tolist(), strict=True) if is_graded}
    has_all_tasks = bool(tasks) and (not config.tasks or tasks >= config.task_weights.keys())
    hint = suggest(name, {*batch.components, "score"} - config.algorithm.component_weights.keys())
    problem = f"algorithm.component_weights: no row has the component {name}"
    if has_all_tasks and (hint or not batch.weight_version.any()):
        known = ", ".join(sorted({*batch.components, "score"} - {name}))
        fix = "weight one of these, or have the reward return it for every response"
        raise InputError(f"{problem}, only {known}; {fix}{hint}")
    log.warning("%s", problem)
