"""Which Hugging Face tensors each Megatron tensor is made of.

A mapping equates rows of the one with rows of the other, so it can be followed both ways and cannot change a
value. Keys are those of Megatron's checkpoints, which are the same under every layer spec and layout.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

type Shape = tuple[int, ...]
type Index = slice | Tensor  # along one axis: a range, or ascending positions
# Gives a part of the named Hugging Face tensor. At most one of the indices is a tensor.
type Reader = Callable[[str, tuple[Index, ...]], Tensor]


@dataclass(frozen=True)
class StridedRows:
    """Of every `period` rows, the `count` from `start` on."""

    start: int
    count: int
    period: int

    def of(self, tensor: Tensor) -> Tensor:
        """A view, shaped `[periods, count, ...]`."""
        return tensor.unflatten(0, (-1, self.period))[:, self.start : self.start + self.count]


@dataclass(frozen=True)
class RowMapping:
    """Rows of a Megatron tensor are, in order, rows of the Hugging Face tensor `name`."""

    hf_name: str
    hf_shape: Shape  # of that whole tensor
    megatron_rows: StridedRows | None = None  # None for all of them
    hf_rows: StridedRows | None = None
    expert: int | None = None  # if it stacks experts, which of them; rows are then those of that slice
    transposed: bool = False  # if our rows are its columns

    def matrix(self, stored: Tensor) -> Tensor:
        """The view of the Hugging Face tensor whose rows `hf_rows` counts."""
        matrix = stored if self.expert is None else stored[self.expert]
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class Weight:
    """One of Megatron's whole tensors."""

    key: str
    shape: Shape
    mappings: tuple[RowMapping, ...]
    split: bool = False  # whether tensor parallelism cuts it; `etp`, if it is an expert's
    expert: int | None = None
    trained: bool = True  # else it is a float32 buffer

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def under(self, our_prefix: str, their_prefix: str) -> "Weight":
        mappings = tuple(
            replace(mapping, hf_name=their_prefix + mapping.hf_name) for mapping in self.mappings
        )
        return replace(self, key=our_prefix + self.key, mappings=mappings)


def renamed(key: str, name: str, *shape: int, split: bool = False, expert: int | None = None) -> Weight:
    """A tensor that is the same on both sides."""
    return Weight(key, shape, (RowMapping(name, shape),), split, expert)


def interleaved(key: str, rows: Mapping[str, int], groups: int, *columns: int) -> Weight:
    """Each of the groups has so many rows of each named tensor, one after the other."""
    mappings = (
        RowMapping(name, (groups * own.count, *columns), megatron_rows=own)
        for name, own in consecutive_rows(rows).items()
    )
    return Weight(key, (groups * sum(rows.values()), *columns), tuple(mappings), split=True)


def consecutive_rows(sizes: Mapping[str, int]) -> dict[str, StridedRows]:
    """The rows of each, where every period holds so many of them in turn."""
    period, start, rows = sum(sizes.values()), 0, {}
    for name, count in sizes.items():
        rows[name] = StridedRows(start, count, period)
        start += count
    return rows


def read_block(weight: Weight, offset: Sequence[int], target: Tensor, read: Reader) -> None:
    """Fills `target`, the block of the weight at `offset`, reading only the numbers that it holds.

    Rows past the weight's end, which pad the vocabulary, become zero.
    """
    first, stop = offset[0], min(offset[0] + len(target), weight.shape[0])
    columns = [slice(start, start + size) for start, size in zip(offset[1:], target.shape[1:], strict=True)]
    target[max(0, stop - first) :] = 0
    for mapping in weight.mappings:
        megatron_rows, hf_rows = paired_rows(weight, mapping)
        within = (first <= megatron_rows) & (megatron_rows < stop)
        megatron_rows, hf_rows = megatron_rows[within], hf_rows[within]
        if not len(megatron_rows):
            continue
        block = [_as_index(hf_rows), *columns]
        if mapping.transposed:
            block.reverse()
        if mapping.expert is not None:
            block.insert(0, slice(mapping.expert, mapping.expert + 1))
        part = replace(mapping, expert=None if mapping.expert is None else 0).matrix(
            read(mapping.hf_name, tuple(block))
        )
        target[_as_index(megatron_rows - first)] = part.to(target)


def _as_index(positions: Tensor) -> Index:
    """A slice if they have no gaps, since that needs no copy."""
    whole = span(positions)
    return whole if whole.stop - whole.start == len(positions) else positions


def span(index: Index) -> slice:
    """The range from its first position to its last."""
    return index if isinstance(index, slice) else slice(int(index[0]), int(index[-1]) + 1)


def shifted(index: Index, origin: int) -> Index:
    """The same positions, counted from `origin`."""
    return slice(index.start - origin, index.stop - origin) if isinstance(index, slice) else index - origin


def paired_rows(weight: Weight, mapping: RowMapping) -> tuple[Tensor, Tensor]:
    """The numbers of the rows that the mapping equates: megatron_rows, and hf_rows."""
    megatron_rows = torch.arange(weight.shape[0])
    hf_rows = torch.arange(len(mapping.matrix(torch.empty(mapping.hf_shape, device="meta"))))
    return _select(megatron_rows, mapping.megatron_rows), _select(hf_rows, mapping.hf_rows)


def _select(tensor: Tensor, rows: StridedRows | None) -> Tensor:
    return rows.of(tensor).flatten(0, 1) if rows else tensor


def to_huggingface(
    tensors: Iterable[tuple[str, Tensor]], table: Mapping[str, Weight]
) -> Iterator[tuple[str, Tensor]]:
    """Whole Megatron tensors as Hugging Face's. One that is made of several comes with the last of them."""
    unfinished: dict[str, Tensor] = {}
    filled = Counter[str]()
    for key, tensor in tensors:
        weight = table[key]
        for mapping in weight.mappings:
            part = _select(tensor[: weight.shape[0]], mapping.megatron_rows)
            if mapping.hf_rows is None and mapping.expert is None:
                yield mapping.hf_name, part.T.contiguous() if mapping.transposed else part
                continue
            if mapping.hf_name not in unfinished:
                unfinished[mapping.hf_name] = tensor.new_empty(mapping.hf_shape)
            matrix = mapping.matrix(unfinished[mapping.hf_name])
            place = mapping.hf_rows.of(matrix) if mapping.hf_rows else matrix
            place.copy_(part.reshape(place.shape))
            filled[mapping.hf_name] += part.numel()
            if filled[mapping.hf_name] == math.prod(mapping.hf_shape):
                yield mapping.hf_name, unfinished.pop(mapping.hf_name)
    assert not unfinished, f"parts of {', '.join(unfinished)} never came"
