"""Fields whose rows lie in an object store. They select and join as references, and are fetched when read."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.batch.ragged import Ragged


class Place(NamedTuple):
    """A row is `fetch([reference])[0][field][row]`."""

    fetch: Callable[[list[Any]], list[Any]]
    reference: Any
    field: str
    row: int


def fetch(places: Sequence[Place]) -> list[Any]:
    if not places:
        return []
    references = list({place.reference for place in places})
    objects = dict(zip(references, places[0].fetch(references), strict=True))
    return [objects[place.reference][place.field][place.row] for place in places]


@dataclass(frozen=True, eq=False)
class StoredTexts:
    places: list[Place]

    def __len__(self) -> int:
        return len(self.places)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTexts, (self.places,)

    @cached_property
    def strings(self) -> list[str]:
        return fetch(self.places)


def summarize(field: str, rows: Ragged) -> dict[str, list[int]]:
    """What the controller asks of this field's rows at every step, worked out while they are at hand."""
    if field == "response_mask":
        return {"sum": rows.sum().tolist()}
    if field == "token_advantages":
        return {"any": rows.any().tolist()}
    if field == "prompt_ids":
        digests = (hashlib.blake2b(row.numpy().tobytes(), digest_size=8).digest() for row in rows.rows())
        return {"identities": [int.from_bytes(digest) for digest in digests]}
    return {}


class StoredRagged(Ragged):
    """Knows its rows' lengths and summaries. A row without a place is all NaN."""

    def __init__(
        self,
        places: Sequence[Place | None],
        lengths: Tensor,
        dtype: torch.dtype,
        summaries: dict[str, list[int]] | None = None,
    ) -> None:
        object.__setattr__(self, "lengths", lengths)
        self.places, self.dtype, self._summaries = places, dtype, summaries or {}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.places, self.lengths.numpy(), self.dtype, self._summaries

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        places, lengths, dtype, summaries = state
        StoredRagged.__init__(self, places, torch.tensor(lengths), dtype, summaries)

    @staticmethod
    def join(parts: Sequence["StoredRagged"]) -> "StoredRagged":
        shared = set.intersection(*(set(part._summaries) for part in parts))
        return StoredRagged(
            [place for part in parts for place in part.places],
            torch.cat([part.lengths for part in parts]),
            parts[0].dtype,
            {name: [value for part in parts for value in part._summaries[name]] for name in shared},
        )

    @cached_property
    def values(self) -> Tensor:
        values = torch.empty(int(self.offsets[-1]), dtype=self.dtype)
        rows = iter(fetch([place for place in self.places if place]))
        targets = np.split(values.numpy(), self.offsets[1:].numpy())
        for place, target in zip(self.places, targets, strict=False):  # the last target is empty
            target[:] = next(rows) if place else math.nan
        return values

    def select(self, rows: Tensor) -> "StoredRagged":
        index = rows.tolist()
        summaries = {name: [column[row] for row in index] for name, column in self._summaries.items()}
        return StoredRagged([self.places[row] for row in index], self.lengths[rows], self.dtype, summaries)

    def sum(self) -> Tensor:
        known = self._summaries.get("sum")
        return super().sum() if known is None else torch.tensor(known, dtype=torch.int64)

    def any(self) -> Tensor:
        known = self._summaries.get("any")
        return super().any() if known is None else torch.tensor(known, dtype=torch.bool)

    def identities(self) -> Sequence[Hashable]:
        known = self._summaries.get("identities")
        return super().identities() if known is None else known
