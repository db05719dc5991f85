"""Relates a batch's rows to its episodes.

An episode is one attempt at a prompt. An agent's episode can take several rows, but it has one reward and
must count once in a baseline or a metric. Code that counts samples therefore works on `join_episodes(batch)`.
"""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megarl.batch.batch import Batch
from megarl.batch.fields import FIELDS, PerToken
from megarl.batch.ragged import LazyRagged, Ragged
from megarl.errors import InputError


class EpisodeIndex:
    """Numbers a batch's episodes in the order of their first rows.

    If rows 0 and 2 are one episode and row 1 is another, `of_row` is `[0, 1, 0]` and `first_row` is `[0, 1]`.
    `sum`, `any` and `max` turn a value for each row into one for each episode, and `values[of_row]` gives
    each row its episode's value.
    """

    def __init__(self, batch: Batch) -> None:
        rows = torch.arange(len(batch))
        self.first_row = self.of_row = rows
        if (batch.episode >= 0).any():
            # A row that is a whole episode gets a negative number that no other row has.
            number = batch.episode.where(batch.episode >= 0, -1 - rows)
            label = _dense_ranks(_dense_ranks(batch.group) * len(batch) + _dense_ranks(number))
            first = rows.scatter_reduce(0, label, rows, "amin", include_self=False)[label]
            self.first_row, self.of_row = first.unique(return_inverse=True)

    def __len__(self) -> int:
        return len(self.first_row)

    @property
    def is_trivial(self) -> bool:
        """Whether every row is an episode of its own."""
        return len(self) == len(self.of_row)

    @cached_property
    def order(self) -> Tensor:
        """The indices of all rows, sorted by episode."""
        return self.of_row.argsort(stable=True)

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self)).index_add(0, self.of_row, values)

    def any(self, values: Tensor) -> Tensor:
        return self.sum(values.long()) > 0

    def max(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self)).scatter_reduce(0, self.of_row, values, "amax", include_self=False)

    def nanmax(self, values: Tensor) -> Tensor:
        """Returns each episode's maximum, ignoring NaN. It is NaN only if all of its rows are."""
        known = ~values.isnan()
        return self.max(values.where(known, -math.inf)).where(self.any(known), math.nan)

    def last_row(self, where: Tensor) -> Tensor:
        """Returns each episode's last row in which `where` is true, or else its first row."""
        return self.max(torch.arange(len(where)).where(where, self.first_row[self.of_row]))

    def sum_before(self, values: Tensor) -> Tensor:
        """Returns for each row the sum over the earlier rows of its episode."""
        before = torch.empty_like(values)
        before[self.order] = values[self.order].cumsum(0) - values[self.order]
        return before - before[self.first_row][self.of_row]

    def split(self, joined: Ragged, lengths: Tensor) -> Ragged:
        """Splits a per-token field of the joined episodes back into the rows, which have these lengths."""
        if self.is_trivial:
            return joined
        return Ragged(joined.values, lengths[self.order]).select(self.order.argsort())


def join_episodes(batch: Batch) -> Batch:
    """Returns one row for each episode: its first row's prompt, and all of its responses end to end.

    The result is for statistics: the model never saw such a sequence, so it must not be run through one.
    No remote field is fetched until it is read.
    """
    episodes = EpisodeIndex(batch)
    if episodes.is_trivial:
        return batch
    check_episodes(batch)
    last = episodes.last_row(batch.response_mask.sum() > 0)
    members = Ragged(episodes.order, episodes.of_row.bincount())
    fields: dict[str, Any] = {}
    for name, value in batch.fields.items():
        if name == "response_ids" or isinstance(FIELDS[name], PerToken):
            fields[name] = _JoinedRagged(value, members)
        elif name in ("next_value", "response_text", "messages"):
            fields[name] = FIELDS[name].select(value, last)
        elif name != "routed_experts":
            fields[name] = FIELDS[name].select(value, episodes.first_row)
    fields |= {
        "reward": fields["reward"].where(~episodes.any(~batch.reward.isfinite()), math.nan),
        "components": {name: episodes.nanmax(column) for name, column in batch.components.items()},
        "truncated": episodes.any(batch.truncated),
        "looping": episodes.any(batch.looping),
        "mask_sample": episodes.any(batch.mask_sample),
        "loss_multiplier": -episodes.max(-batch.loss_multiplier),
        "logprob_gap": episodes.nanmax(batch.logprob_gap),
    }
    if "out_of_turns" in batch:
        fields["out_of_turns"] = episodes.any(batch.out_of_turns)
    return Batch(**fields)


def check_episodes(batch: Batch) -> None:
    """Raises if the rows of an episode disagree on its reward, components, task or loss multiplier."""
    episodes = EpisodeIndex(batch)
    if episodes.is_trivial:
        return
    tasks = {name: number for number, name in enumerate(set(batch.task))}
    columns = {
        "reward": batch.reward,
        "loss_multiplier": batch.loss_multiplier.where(batch.loss_multiplier > 0, math.nan),
        "task": torch.tensor([tasks[name] for name in batch.task], dtype=torch.float64),
    } | {f"components.{name}": column for name, column in batch.components.items()}
    for name, column in columns.items():
        known = column.where(column.isfinite(), math.nan)
        disagrees = episodes.nanmax(known) > -episodes.nanmax(-known)
        if disagrees.any():
            raise InconsistentEpisode(name, int(episodes.first_row[disagrees][0]))


class InconsistentEpisode(InputError):
    """The rows of an episode disagree on `field`. `row` is the episode's first row."""

    def __init__(self, field: str, row: int) -> None:
        super().__init__(field, row)
        self.field = field
        self.row = row

    def __str__(self) -> str:
        return f"{self.field} differs between the rows of an episode, which has only one"


class _JoinedRagged(LazyRagged):
    """A lazy view of a field, in which row `i` is that field's rows `members[i]`, end to end."""

    def __init__(self, rows: Ragged, members: Ragged) -> None:
        self._rows = rows
        self._members = members
        super().__init__(self._add_up(rows.lengths), rows.dtype)

    @cached_property
    def values(self) -> Tensor:
        is_in_order = torch.equal(self._members.values, torch.arange(len(self._rows)))
        return (self._rows if is_in_order else self._rows.select(self._members.values)).values

    def select(self, rows: Tensor) -> "_JoinedRagged":
        return _JoinedRagged(self._rows, self._members.select(rows))

    def sum(self) -> Tensor:
        return self._add_up(self._rows.sum())

    def _add_up(self, of_rows: Tensor) -> Tensor:
        members = self._members
        owners = members.spread(torch.arange(len(members)))
        return of_rows.new_zeros(len(members)).index_add(0, owners, of_rows[members.values])


def _dense_ranks(values: Tensor) -> Tensor:
    """Replaces each value by its index among the sorted distinct values."""
    return values.unique(return_inverse=True)[1]
