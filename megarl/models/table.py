"""Which Hugging Face tensors each Megatron tensor is made of.

A link equates rows of the one with rows of the other, so it can be followed both ways and cannot change a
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
class Rows:
    """Of every `period` rows, the `count` from `start` on."""

    start: int
    count: int
    period: int

    def of(self, tensor: Tensor) -> Tensor:
        """A view, shaped `[periods, count, ...]`."""
        return tensor.unflatten(0, (-1, self.period))[:, self.start : self.start + self.count]


@dataclass(frozen=True)
class Link:
    """Rows of a Megatron tensor are, in order, rows of the Hugging Face tensor `name`."""

    name: str
    shape: Shape  # of that whole tensor
    ours: Rows | None = None  # None for all of them
    theirs: Rows | None = None
    index: int | None = None  # if it stacks experts, which of them; rows are then those of that slice
    transposed: bool = False  # if our rows are its columns

    def matrix(self, stored: Tensor) -> Tensor:
        """The view of the Hugging Face tensor whose rows `theirs` counts."""
        matrix = stored if self.index is None else stored[self.index]
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class Weight:
    """One of Megatron's whole tensors."""

    key: str
    shape: Shape
    links: tuple[Link, ...]
    split: bool = False  # whether tensor parallelism cuts it; `etp`, if it is an expert's
    expert: int | None = None
    trained: bool = True  # else it is a float32 buffer

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def under(self, our_prefix: str, their_prefix: str) -> "Weight":
        links = tuple(replace(link, name=their_prefix + link.name) for link in self.links)
        return replace(self, key=our_prefix + self.key, links=links)


def renamed(key: str, name: str, *shape: int, split: bool = False, expert: int | None = None) -> Weight:
    """A tensor that is the same on both sides."""
    return Weight(key, shape, (Link(name, shape),), split, expert)


def interleaved(key: str, rows: Mapping[str, int], groups: int, *columns: int) -> Weight:
    """Each of the groups has so many rows of each named tensor, one after the other."""
    links = (
        Link(name, (groups * own.count, *columns), ours=own) for name, own in one_after_another(rows).items()
    )
    return Weight(key, (groups * sum(rows.values()), *columns), tuple(links), split=True)


def one_after_another(sizes: Mapping[str, int]) -> dict[str, Rows]:
    """The rows of each, where every period holds so many of them in turn."""
    period, start, rows = sum(sizes.values()), 0, {}
    for name, count in sizes.items():
        rows[name] = Rows(start, count, period)
        start += count
    return rows


def read_block(weight: Weight, offset: Sequence[int], target: Tensor, read: Reader) -> None:
    """Fills `target`, the block of the weight at `offset`, reading only the numbers that it holds.

    Rows past the weight's end, which pad the vocabulary, become zero.
    """
    first, stop = offset[0], min(offset[0] + len(target), weight.shape[0])
    columns = [slice(start, start + size) for start, size in zip(offset[1:], target.shape[1:], strict=True)]
    target[max(0, stop - first) :] = 0
    for link in weight.links:
        ours, theirs = paired_rows(weight, link)
        within = (first <= ours) & (ours < stop)
        ours, theirs = ours[within], theirs[within]
        if not len(ours):
            continue
        block = [_as_index(theirs), *columns]
        if link.transposed:
            block.reverse()
        if link.index is not None:
            block.insert(0, slice(link.index, link.index + 1))
        part = replace(link, index=None if link.index is None else 0).matrix(read(link.name, tuple(block)))
        target[_as_index(ours - first)] = part.to(target)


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


def paired_rows(weight: Weight, link: Link) -> tuple[Tensor, Tensor]:
    """The numbers of the rows that the link equates: ours, and theirs."""
    ours = torch.arange(weight.shape[0])
    theirs = torch.arange(len(link.matrix(torch.empty(link.shape, device="meta"))))
    return _select(ours, link.ours), _select(theirs, link.theirs)


def _select(tensor: Tensor, rows: Rows | None) -> Tensor:
    return rows.of(tensor).flatten(0, 1) if rows else tensor


def to_huggingface(
    tensors: Iterable[tuple[str, Tensor]], table: Mapping[str, Weight]
) -> Iterator[tuple[str, Tensor]]:
    """Whole Megatron tensors as Hugging Face's. One that is made of several comes with the last of them."""
    unfinished: dict[str, Tensor] = {}
    filled = Counter[str]()
    for key, tensor in tensors:
        weight = table[key]
        for link in weight.links:
            part = _select(tensor[: weight.shape[0]], link.ours)
            if link.theirs is None and link.index is None:
                yield link.name, part.T.contiguous() if link.transposed else part
                continue
            if link.name not in unfinished:
                unfinished[link.name] = tensor.new_empty(link.shape)
            matrix = link.matrix(unfinished[link.name])
            place = link.theirs.of(matrix) if link.theirs else matrix
            place.copy_(part.reshape(place.shape))
            filled[link.name] += part.numel()
            if filled[link.name] == math.prod(link.shape):
                yield link.name, unfinished.pop(link.name)
    assert not unfinished, f"parts of {', '.join(unfinished)} never came"
