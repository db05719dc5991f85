"""Batch fields whose rows are in Ray's object store, so that tokens need not pass through the controller.

The batch holds only a reference for each row. Selecting and concatenating rows moves those references, and a
field is fetched when its values are first read. `cluster/object_store.py` puts the rows into the store.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.batch.ragged import LazyRagged


class RowRef(NamedTuple):
    """Where one row of one field is stored. Its value is `fetch([reference])[0][field][row]`."""

    fetch: Callable[[list[Any]], list[Any]]
    reference: Any
    field: str
    row: int


def fetch(refs: Sequence[RowRef]) -> list[Any]:
    if not refs:
        return []
    references = list({ref.reference for ref in refs})
    objects = dict(zip(references, refs[0].fetch(references), strict=True))
    return [objects[ref.reference][ref.field][ref.row] for ref in refs]


def _to_tuples(refs: Sequence[RowRef | None]) -> list[tuple[Any, ...] | None]:
    """Plain tuples are pickled in C, whereas cloudpickle calls Python twice for each named tuple."""
    return [None if ref is None else tuple(ref) for ref in refs]


def _to_refs(tuples: list[Any]) -> list[Any]:
    return [None if fields is None else RowRef._make(fields) for fields in tuples]


@dataclass(frozen=True, eq=False)
class RemoteTexts:
    """A text field in the object store."""

    refs: list[RowRef]

    def __len__(self) -> int:
        return len(self.refs)

    def __getstate__(self) -> tuple[Any, ...]:
        return (_to_tuples(self.refs),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        RemoteTexts.__init__(self, _to_refs(state[0]))

    @cached_property
    def strings(self) -> list[str]:
        return fetch(self.refs)


class RemoteRagged(LazyRagged):
    """A per-token field in the object store. A row whose reference is None is all NaN.

    `summaries` are small facts about each row, such as its sum, that were computed before it was stored.
    They answer the controller's usual questions without a fetch.
    """

    def __init__(
        self,
        refs: Sequence[RowRef | None],
        lengths: Tensor,
        dtype: torch.dtype,
        summaries: dict[str, list[Any]] | None = None,
    ) -> None:
        super().__init__(lengths, dtype)
        self.refs = refs
        self.summaries = summaries or {}

    def __getstate__(self) -> tuple[Any, ...]:
        return _to_tuples(self.refs), self.lengths.numpy(), self.dtype, self.summaries

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        refs, lengths, dtype, summaries = state
        RemoteRagged.__init__(self, _to_refs(refs), torch.tensor(lengths), dtype, summaries)

    @staticmethod
    def join(parts: Sequence["RemoteRagged"]) -> "RemoteRagged":
        shared = set.intersection(*(set(part.summaries) for part in parts))
        return RemoteRagged(
            [ref for part in parts for ref in part.refs],
            torch.cat([part.lengths for part in parts]),
            parts[0].dtype,
            {name: [value for part in parts for value in part.summaries[name]] for name in shared},
        )

    @cached_property
    def values(self) -> Tensor:
        values = torch.empty(int(self.offsets[-1]), dtype=self.dtype)
        rows = iter(fetch([ref for ref in self.refs if ref]))
        targets = np.split(values.numpy(), self.offsets[1:].numpy())
        for ref, target in zip(self.refs, targets, strict=False):  # the last target is empty
            target[:] = next(rows) if ref else math.nan
        return values

    def select(self, rows: Tensor) -> "RemoteRagged":
        index = rows.tolist()
        summaries = {name: [column[row] for row in index] for name, column in self.summaries.items()}
        return RemoteRagged([self.refs[row] for row in index], self.lengths[rows], self.dtype, summaries)

    def sum(self) -> Tensor:
        known = self.summaries.get("sum")
        return super().sum() if known is None else torch.tensor(known, dtype=torch.int64)

    def any(self) -> Tensor:
        known = self.summaries.get("any")
        return super().any() if known is None else torch.tensor(known, dtype=torch.bool)
