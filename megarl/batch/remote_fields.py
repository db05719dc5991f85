"""Fields whose rows lie in an object store. They select and join as references, and are fetched when read."""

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
    """A row is `fetch([reference])[0][field][row]`."""

    fetch: Callable[[list[Any]], list[Any]]
    reference: Any
    field: str
    row: int


def fetch(places: Sequence[RowRef]) -> list[Any]:
    if not places:
        return []
    references = list({place.reference for place in places})
    objects = dict(zip(references, places[0].fetch(references), strict=True))
    return [objects[place.reference][place.field][place.row] for place in places]


def _to_tuples(places: Sequence[RowRef | None]) -> list[tuple[Any, ...] | None]:
    """Plain tuples pickle in C. For each named one, cloudpickle would call Python twice."""
    return [place and tuple(place) for place in places]


def _to_places(tuples: list[Any]) -> list[Any]:
    return [fields and RowRef._make(fields) for fields in tuples]


@dataclass(frozen=True, eq=False)
class RemoteTexts:
    places: list[RowRef]

    def __len__(self) -> int:
        return len(self.places)

    def __getstate__(self) -> tuple[Any, ...]:
        return (_to_tuples(self.places),)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        RemoteTexts.__init__(self, _to_places(state[0]))

    @cached_property
    def strings(self) -> list[str]:
        return fetch(self.places)


class RemoteRagged(LazyRagged):
    """Knows its rows' lengths and summaries. A row without a place is all NaN."""

    def __init__(
        self,
        places: Sequence[RowRef | None],
        lengths: Tensor,
        dtype: torch.dtype,
        summaries: dict[str, list[Any]] | None = None,
    ) -> None:
        super().__init__(lengths, dtype)
        self.places, self.summaries = places, summaries or {}

    def __getstate__(self) -> tuple[Any, ...]:
        return _to_tuples(self.places), self.lengths.numpy(), self.dtype, self.summaries

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        places, lengths, dtype, summaries = state
        RemoteRagged.__init__(self, _to_places(places), torch.tensor(lengths), dtype, summaries)

    @staticmethod
    def join(parts: Sequence["RemoteRagged"]) -> "RemoteRagged":
        shared = set.intersection(*(set(part.summaries) for part in parts))
        return RemoteRagged(
            [place for part in parts for place in part.places],
            torch.cat([part.lengths for part in parts]),
            parts[0].dtype,
            {name: [value for part in parts for value in part.summaries[name]] for name in shared},
        )

    @cached_property
    def values(self) -> Tensor:
        values = torch.empty(int(self.offsets[-1]), dtype=self.dtype)
        rows = iter(fetch([place for place in self.places if place]))
        targets = np.split(values.numpy(), self.offsets[1:].numpy())
        for place, target in zip(self.places, targets, strict=False):  # the last target is empty
            target[:] = next(rows) if place else math.nan
        return values

    def select(self, rows: Tensor) -> "RemoteRagged":
        index = rows.tolist()
        summaries = {name: [column[row] for row in index] for name, column in self.summaries.items()}
        return RemoteRagged([self.places[row] for row in index], self.lengths[rows], self.dtype, summaries)

    def sum(self) -> Tensor:
        known = self.summaries.get("sum")
        return super().sum() if known is None else torch.tensor(known, dtype=torch.int64)

    def any(self) -> Tensor:
        known = self.summaries.get("any")
        return super().any() if known is None else torch.tensor(known, dtype=torch.bool)
