"""Episodes: the rows of a group that are one attempt at its prompt."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megarl.batch.batch import FIELDS, Batch, PerToken
from megarl.batch.ragged import LazyRagged, Ragged
from megarl.errors import InputError


class EpisodeIndex:
    """Numbers a batch's episodes by their first rows. It reduces `[B]` to `[E]`; `x[of_row]` goes back."""

    def __init__(self, batch: Batch) -> None:
        rows = torch.arange(len(batch))
        self.first_row = self.of_row = rows
        if (batch.episode >= 0).any():
            within = batch.episode.where(batch.episode >= 0, -1 - rows)
            label = _ranks(_ranks(batch.group) * len(batch) + _ranks(within))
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
        """All rows, episode by episode."""
        return self.of_row.argsort(stable=True)

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self)).index_add(0, self.of_row, values)

    def any(self, values: Tensor) -> Tensor:
        return self.sum(values.long()) > 0

    def max(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self)).scatter_reduce(0, self.of_row, values, "amax", include_self=False)

    def known_max(self, values: Tensor) -> Tensor:
        """Over the rows that are not NaN; NaN if there is none."""
        known = ~values.isnan()
        return self.max(values.where(known, -math.inf)).where(self.any(known), math.nan)

    def last_row(self, where: Tensor) -> Tensor:
        """Each episode's last row for which this is true, or else its first."""
        return self.max(torch.arange(len(where)).where(where, self.first_row[self.of_row]))

    def sum_before(self, values: Tensor) -> Tensor:
        """For each row, the sum over the earlier rows of its episode."""
        before = torch.empty_like(values)
        before[self.order] = values[self.order].cumsum(0) - values[self.order]
        return before - before[self.first_row][self.of_row]

    def split(self, joined: Ragged, lengths: Tensor) -> Ragged:
        """A per-token field of the joined episodes, back in rows of these lengths."""
        if self.is_trivial:
            return joined
        return Ragged(joined.values, lengths[self.order]).select(self.order.argsort())


def join_episodes(batch: Batch) -> Batch:
    """A row an episode: its first row's prompt, and the responses of all its rows end to end.

    Whatever counts samples works on this. It is no sequence to compute, and fetches nothing until it is read.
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
            fields[name] = _Joined(value, members)
        elif name in ("next_value", "response_text"):
            fields[name] = FIELDS[name].select(value, last)
        elif name != "routed_experts":
            fields[name] = FIELDS[name].select(value, episodes.first_row)
    fields |= {
        "reward": fields["reward"].where(~episodes.any(~batch.reward.isfinite()), math.nan),
        "components": {name: episodes.known_max(column) for name, column in batch.components.items()},
        "truncated": episodes.any(batch.truncated),
        "looping": episodes.any(batch.looping),
        "mask_sample": episodes.any(batch.mask_sample),
        "loss_multiplier": -episodes.max(-batch.loss_multiplier),
        "logprob_gap": episodes.known_max(batch.logprob_gap),
    }
    return Batch(**fields)


def check_episodes(batch: Batch) -> None:
    """Refuses rows of one episode that give different values for what it has only one of."""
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
        divided = episodes.known_max(known) > -episodes.known_max(-known)
        if divided.any():
            raise InconsistentEpisode(name, int(episodes.first_row[divided][0]))


class InconsistentEpisode(InputError):
    """`row` is the episode's first."""

    def __init__(self, field: str, row: int) -> None:
        super().__init__(field, row)
        self.field, self.row = field, row

    def __str__(self) -> str:
        return f"{self.field} differs between the rows of an episode, which has only one"


class _Joined(LazyRagged):
    """Its row `i` is the rows `members[i]` of another field, end to end."""

    def __init__(self, rows: Ragged, members: Ragged) -> None:
        self._rows, self._members = rows, members
        super().__init__(self._add_up(rows.lengths), rows.dtype)

    @cached_property
    def values(self) -> Tensor:
        is_in_order = torch.equal(self._members.values, torch.arange(len(self._rows)))
        return (self._rows if is_in_order else self._rows.select(self._members.values)).values

    def select(self, rows: Tensor) -> "_Joined":
        return _Joined(self._rows, self._members.select(rows))

    def sum(self) -> Tensor:
        return self._add_up(self._rows.sum())

    def _add_up(self, of_rows: Tensor) -> Tensor:
        members = self._members
        owners = members.spread(torch.arange(len(members)))
        return of_rows.new_zeros(len(members)).index_add(0, owners, of_rows[members.values])


def _ranks(values: Tensor) -> Tensor:
    return values.unique(return_inverse=True)[1]
