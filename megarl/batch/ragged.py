"""Rows of different lengths, stored end to end without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Ragged:
    """The rows `[[5, 2], [7]]` have the `values` `[5, 2, 7]` and the `lengths` `[2, 1]`."""

    values: Tensor
    lengths: Tensor

    def __post_init__(self) -> None:
        if self.lengths.ndim != 1 or int(self.lengths.sum()) != len(self.values):
            raise ValueError(f"the rows' lengths do not add up to {len(self.values)} values")

    @staticmethod
    def from_rows(rows: Sequence[Any], dtype: torch.dtype) -> "Ragged":
        tensors = [torch.as_tensor(row, dtype=dtype) for row in rows]
        lengths = torch.tensor([len(row) for row in tensors], dtype=torch.int64)
        return Ragged(torch.cat(tensors) if tensors else torch.empty(0, dtype=dtype), lengths)

    @staticmethod
    def cat(parts: Sequence["Ragged"]) -> "Ragged":
        return Ragged(torch.cat([part.values for part in parts]), torch.cat([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @cached_property
    def offsets(self) -> Tensor:
        """Where each row starts, and where the last one ends: `[B + 1]`."""
        return torch.cat([self.lengths.new_zeros(1), self.lengths.cumsum(0)])

    def rows(self) -> list[Tensor]:
        return list(self.values.split(self.lengths.tolist())) if len(self) else []

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self.rows()]

    def select(self, rows: Tensor) -> "Ragged":
        bounds = zip(self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), strict=True)
        pieces = [self.values[start:end] for start, end in bounds]
        return Ragged(torch.cat(pieces) if pieces else self.values[:0].clone(), self.lengths[rows])

    def like(self, values: Tensor) -> "Ragged":
        """Returns other values, split into rows of the same lengths."""
        return Ragged(values, self.lengths)

    def spread(self, per_row: Tensor) -> Tensor:
        """Repeats each row's number for each of its entries: `[B]` to `[tokens]`."""
        return per_row.repeat_interleave(self.lengths, output_size=len(self.values))

    def any(self) -> Tensor:
        """Whether each row has an entry that is not 0: bool `[B]`."""
        return torch.tensor([bool(row.any()) for row in self.rows()], dtype=torch.bool)

    def sum(self) -> Tensor:
        """Returns each row's sum, `[B]`: float64, or int64 for bool and integer values."""
        dtype = torch.float64 if self.values.is_floating_point() else torch.int64
        return torch.tensor([row.sum(dtype=dtype).item() for row in self.rows()], dtype=dtype)


class LazyRagged(Ragged):
    """A `Ragged` whose lengths and dtype are known, but whose `values` a subclass gets only when read."""

    def __init__(self, lengths: Tensor, dtype: torch.dtype) -> None:
        object.__setattr__(self, "lengths", lengths)
        self._dtype = dtype

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype
