"""Chooses each epoch's prompts by their earlier groups: `data.retire_above` and `data.sampler`.

An epoch is planned when its first prompt is needed, from the steps that have finished by then. The plan is
part of the history, so a resumed run does not plan it again from more steps than an unbroken run had.
"""

import bisect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from megarl.config.schema.data import DataConfig
from megarl.config.schema.tasks import task_prefix
from megarl.data.cursor import Position, PromptCursor
from megarl.data.prompt import Prompt
from megarl.data.prompt_history import Epoch, PromptHistory
from megarl.errors import InputError, RunError
from megarl.utils.plugins import call_error, load_plugin, signature_of


def load_sampler(config: DataConfig) -> Callable[..., Any] | None:
    if config.sampler is None:
        return None
    sampler = load_plugin("data.sampler", config.sampler)
    if error := call_error(signature_of("data.sampler", sampler), epoch=0, history=None):
        raise InputError(f"data.sampler: {config.sampler} must take the keywords epoch and history: {error}")
    return sampler


class Curriculum:
    """One task's stream of prompts, and their history. With neither key set, it is the cursor's stream."""

    def __init__(self, cursor: PromptCursor, config: DataConfig, task: str, start: Position) -> None:
        self._cursor = cursor
        self._config = config
        self._task = task
        self._sampler = load_sampler(config)
        self._count = len(cursor.prompts)
        self.history = start.history or self._new_history(start)

    def at(self, position: int) -> Prompt:
        epoch = self.epoch_at(position)
        return self._cursor.prompts[int(self._order_of(epoch)[position - epoch.start])]

    def epoch_at(self, position: int) -> Epoch:
        epochs = self.history.epochs
        if not epochs:
            epochs.append(self._plan(0, start=0))
        while epochs[-1].end <= position:
            epochs.append(self._plan(epochs[-1].number + 1, start=epochs[-1].end))
        return epochs[bisect.bisect_right(epochs, position, key=lambda epoch: epoch.end)]

    def record(self, positions: np.ndarray, outcomes: Mapping[str, np.ndarray]) -> None:
        """Notes how the groups at these positions of the stream turned out. The positions are sorted."""
        for epoch in self.history.epochs:
            groups = slice(*positions.searchsorted([epoch.start, epoch.end]))
            if groups.start == groups.stop:
                continue
            indices = self._order_of(epoch)[positions[groups] - epoch.start]
            np.add.at(self.history.visits, indices, 1)  # a sampler may repeat a prompt
            for name, values in self.history.outcomes.items():
                values[indices] = outcomes[name][groups]

    def keep_epochs(self, first: int, last: int) -> None:
        """Forgets the epochs outside these positions. A later one is then planned again, knowing more."""
        epochs = self.history.epochs
        epochs[:] = [epoch for epoch in epochs if epoch.end > first and epoch.start <= last]

    def _new_history(self, start: Position) -> PromptHistory:
        """A checkpoint may have a position but no history. Its epochs so far then had all prompts."""
        history = PromptHistory.empty(self._count)
        if start.prompts:
            first = min(start.pending, default=start.prompts - 1) // self._count
            last = (start.prompts - 1) // self._count
            history.epochs = [Epoch(n, n * self._count, self._count) for n in range(first, last + 1)]
        return history

    def _order_of(self, epoch: Epoch) -> np.ndarray:
        return self._cursor.order(epoch.number, self._count) if epoch.order is None else epoch.order

    def _plan(self, number: int, start: int) -> Epoch:
        if not self._config.has_curriculum:
            return Epoch(number, start, self._count)
        threshold = self._config.retire_above
        is_retired = self.history.outcomes["pass_rate"] >= (np.inf if threshold is None else threshold)
        if self._sampler:
            order = self._ask_sampler(self._sampler, number)
            order = order[~is_retired[order]]
        else:
            remaining = np.flatnonzero(~is_retired).astype(np.int32)
            order = remaining[self._cursor.order(number, len(remaining))]
        if not len(order):
            other_fix = ", or set the task's weight to 0" if self._task else ""
            raise RunError(
                f"{task_prefix(self._task)}data.retire_above: every prompt of epoch {number} is solved and "
                f"has retired. To go on, fork the run with harder data, unset the key{other_fix}"
            )
        return Epoch(number, start, len(order), int(is_retired.sum()), order)

    def _ask_sampler(self, sampler: Callable[..., Any], epoch: int) -> np.ndarray:
        name = f"{task_prefix(self._task)}data.sampler: {self._config.sampler}"
        try:
            result = sampler(epoch=epoch, history=self.history.table(self._task))
            order = np.asarray(list(result) if hasattr(result, "__next__") else result)
        except (Exception, SystemExit) as error:
            raise RunError(f"{name} failed in epoch {epoch}: {type(error).__name__}: {error}") from error
        if order.ndim != 1 or not len(order) or order.dtype.kind not in "iu":
            raise RunError(
                f"{name} must return one or more prompt indices, as integers, but in epoch {epoch} it "
                f"returned {reprlib.repr(result)}"
            )
        if len(outside := order[(order < 0) | (order >= self._count)]):
            raise RunError(
                f"{name} returned the index {outside[0]} in epoch {epoch}, but the prompts are 0 to "
                f"{self._count - 1}"
            )
        return order.astype(np.int32)
