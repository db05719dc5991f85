"""The kinds of field that a batch declares. Each kind checks, selects and concatenates its own values."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from megarl.batch.ragged import LazyRagged, Ragged
from megarl.batch.remote_fields import RemoteRagged, RemoteTexts

# Every field of `Batch`, in the order of declaration. Defining that class fills this in.
FIELDS: dict[str, "Field[Any]"] = {}


class _HasFields(Protocol):
    fields: dict[str, Any]


class Field[T]:
    """A descriptor that declares one field of `Batch`, and reads its value from `batch.fields`."""

    def __init__(self, dtype: torch.dtype | None = None, default: Any = None) -> None:
        self.dtype = dtype
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        FIELDS[name] = self

    def __get__(self, batch: _HasFields, owner: type) -> T:
        if batch is None:
            return self
        if self.name not in batch.fields:
            raise AttributeError(f"the batch has no {self.name}")
        return batch.fields[self.name]

    def __set__(self, batch: _HasFields, value: T) -> None:
        raise AttributeError(f"a batch does not change; use replace({self.name}=...)")

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> T:
        """Returns the value with the declared type and shape, or raises. `fields` are the earlier ones."""
        raise NotImplementedError

    def fill(self, rows: int, fields: Mapping[str, Any]) -> T:
        """Returns the default value for this many rows."""
        raise NotImplementedError

    def select(self, value: T, rows: Tensor) -> T:
        raise NotImplementedError

    def cat(self, values: Sequence[T]) -> T:
        raise NotImplementedError


def _dense(name: str, value: Any, dtype: torch.dtype | None, rows: int) -> Tensor:
    tensor = torch.as_tensor(value, dtype=dtype)
    if tensor.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} must have the shape [{rows}], not {list(tensor.shape)}")
    return tensor.reshape(rows)


class NumberPerRow(Field[Tensor]):
    """One number or bool for each row, as a `[B]` tensor."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> Tensor:
        return _dense(self.name, value, self.dtype, rows)

    def fill(self, rows: int, fields: Mapping[str, Any]) -> Tensor:
        return torch.full((rows,), self.default, dtype=self.dtype)

    def select(self, value: Tensor, rows: Tensor) -> Tensor:
        return value[rows]

    def cat(self, values: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(values))


class NumbersByName(Field[dict[str, Tensor]]):
    """A dict of `[B]` tensors. A row that has no value for a name holds NaN there."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return {key: _dense(f"{self.name}.{key}", value[key], self.dtype, rows) for key in sorted(value)}

    def fill(self, rows: int, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        return {}

    def select(self, value: dict[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
        return {key: column[rows] for key, column in value.items()}

    def cat(self, values: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {key: torch.cat([value[key] for value in values]) for key in values[0]}


class TextPerRow(Field[Any]):
    """One string for each row. Reading the field gives a list, which it fetches if the texts are remote."""

    def __get__(self, batch: _HasFields, owner: type) -> list[str]:
        texts = super().__get__(batch, owner)
        return texts.strings if isinstance(texts, RemoteTexts) else texts

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> list[str] | RemoteTexts:
        if len(value) != rows:
            raise ValueError(f"{self.name} must have {rows} rows, not {len(value)}")
        return value if isinstance(value, RemoteTexts) else list(value)

    def fill(self, rows: int, fields: Mapping[str, Any]) -> list[str]:
        return [self.default] * rows

    def select(self, value: list[str] | RemoteTexts, rows: Tensor) -> list[str] | RemoteTexts:
        if isinstance(value, RemoteTexts):
            return RemoteTexts([value.refs[row] for row in rows.tolist()])
        return [value[row] for row in rows.tolist()]

    def cat(self, values: Sequence[Any]) -> list[str] | RemoteTexts:
        if all(isinstance(value, RemoteTexts) for value in values):
            return RemoteTexts([ref for value in values for ref in value.refs])
        lists = (value.strings if isinstance(value, RemoteTexts) else value for value in values)
        return [text for texts in lists for text in texts]


class TuplePerRow[T](Field[list[tuple[T, ...]]]):
    """A few small Python values for each row. Unlike tokens, they stay on the controller."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> list[tuple[T, ...]]:
        if len(value) != rows:
            raise ValueError(f"{self.name} must have {rows} rows, not {len(value)}")
        return [tuple(row) for row in value]

    def fill(self, rows: int, fields: Mapping[str, Any]) -> list[tuple[T, ...]]:
        return [()] * rows

    def select(self, value: list[tuple[T, ...]], rows: Tensor) -> list[tuple[T, ...]]:
        return [value[row] for row in rows.tolist()]

    def cat(self, values: Sequence[list[tuple[T, ...]]]) -> list[tuple[T, ...]]:
        return [row for value in values for row in value]


class ListPerRow(Field[Ragged]):
    """One list of any length for each row, as a `Ragged`."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> Ragged:
        assert self.dtype is not None
        if isinstance(value, LazyRagged) and (len(value), value.dtype) == (rows, self.dtype):
            return value
        ragged = value if isinstance(value, Ragged) else Ragged.from_rows(value, self.dtype)
        if len(ragged) != rows or ragged.values.ndim != 1:
            raise ValueError(f"{self.name} must be {rows} flat lists")
        return ragged if ragged.values.dtype == self.dtype else ragged.like(ragged.values.to(self.dtype))

    def select(self, value: Ragged, rows: Tensor) -> Ragged:
        return value.select(rows)

    def cat(self, values: Sequence[Ragged]) -> Ragged:
        remote = [value for value in values if isinstance(value, RemoteRagged)]
        return RemoteRagged.join(remote) if len(remote) == len(values) else Ragged.cat(values)


class PerToken(ListPerRow):
    """One value for each response token, as a `Ragged` with the same lengths as `response_ids`."""

    def check(self, value: Any, rows: int, fields: Mapping[str, Any]) -> Ragged:
        ragged = super().check(value, rows, fields)
        if not torch.equal(ragged.lengths, fields["response_ids"].lengths):
            raise ValueError(f"{self.name} must have one entry for each response token")
        return ragged

    def fill(self, rows: int, fields: Mapping[str, Any]) -> Ragged:
        response = fields["response_ids"]
        return response.like(torch.full(response.values.shape, self.default, dtype=self.dtype))
