"""The weight mapping: a table of the Hugging Face (HF) tensors that each Megatron tensor is made of.

A `Weight` is one Megatron tensor. Each of its `RowMapping`s says that some of its rows are some rows of an HF
tensor. For example, `linear_qkv.weight` has three: to `q_proj`, `k_proj` and `v_proj`. A mapping never
changes a value, so the same table serves loading (`read_block`) and weight sync or export (`to_huggingface`).

A *key* is a tensor's name in Megatron's distributed checkpoints, which is the same under every layer spec and
parallel layout. A *block* is a rectangular piece of a tensor, such as one rank's shard.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

type Shape = tuple[int, ...]
type Index = slice | Tensor  # along one axis: a range, or positions in ascending order
# Returns a block of the named HF tensor. At most one of the indices is a tensor.
type Reader = Callable[[str, tuple[Index, ...]], Tensor]


@dataclass(frozen=True)
class StridedRows:
    """Selects rows in a repeating pattern: in every `period` rows, `count` of them from `start` on.

    `StridedRows(1, 1, 2)` selects every odd row.
    """

    start: int
    count: int
    period: int

    def of(self, tensor: Tensor) -> Tensor:
        """Returns a view of the selected rows, shaped `[periods, count, ...]`."""
        return tensor.unflatten(0, (-1, self.period))[:, self.start : self.start + self.count]


@dataclass(frozen=True)
class RowMapping:
    """Says that some rows of a Megatron tensor are, in order, some rows of the HF tensor `hf_name`."""

    hf_name: str
    hf_shape: Shape  # the shape of the whole HF tensor
    megatron_rows: StridedRows | None = None  # None selects all rows, here and in `hf_rows`
    hf_rows: StridedRows | None = None
    expert: int | None = None  # which slice to take first, if the HF tensor stacks all experts
    transposed: bool = False  # whether Megatron's rows are the HF tensor's columns

    def matrix(self, hf_tensor: Tensor) -> Tensor:
        """Returns the view of the HF tensor that `hf_rows` selects from."""
        matrix = hf_tensor if self.expert is None else hf_tensor[self.expert]
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class Weight:
    """One Megatron tensor, with the shape that it has before it is sharded."""

    key: str
    shape: Shape
    mappings: tuple[RowMapping, ...]
    split: bool = False  # whether tensor parallelism shards it (`tp`, or `etp` for an expert)
    expert: int | None = None  # the index of the expert that it belongs to
    trained: bool = True  # False for a float32 buffer, such as a router's bias
    frozen: bool = False  # True for a parameter that gets no gradient, such as an indexer's

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_prefixes(self, key_prefix: str, hf_prefix: str) -> "Weight":
        mappings = tuple(replace(mapping, hf_name=hf_prefix + mapping.hf_name) for mapping in self.mappings)
        return replace(self, key=key_prefix + self.key, mappings=mappings)


def renamed(key: str, name: str, *shape: int, split: bool = False, expert: int | None = None) -> Weight:
    """Describes a tensor that differs only in name: `key` in Megatron, and `name` in HF files."""
    return Weight(key, shape, (RowMapping(name, shape),), split, expert)


def interleaved(key: str, rows: Mapping[str, int], groups: int, *columns: int) -> Weight:
    """Describes a tensor that fuses several HF tensors group by group, as Megatron fuses Q, K and V.

    `rows` says how many rows of each HF tensor one group holds, in order.
    """
    mappings = (
        RowMapping(name, (groups * selection.count, *columns), megatron_rows=selection)
        for name, selection in consecutive_rows(rows).items()
    )
    return Weight(key, (groups * sum(rows.values()), *columns), tuple(mappings), split=True)


def consecutive_rows(sizes: Mapping[str, int]) -> dict[str, StridedRows]:
    """Lays the named pieces out one after another in each period, and returns the rows of each piece."""
    period = sum(sizes.values())
    start = 0
    rows = {}
    for name, count in sizes.items():
        rows[name] = StridedRows(start, count, period)
        start += count
    return rows


def read_block(weight: Weight, offset: Sequence[int], target: Tensor, read: Reader) -> None:
    """Fills `target`, the block of the weight that starts at `offset`, from HF tensors.

    Only the elements that the block holds are read. Rows past the weight's end, which pad the vocabulary,
    become zero.
    """
    first = offset[0]
    stop = min(offset[0] + len(target), weight.shape[0])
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
    """Returns a slice if the positions have no gaps, since slicing needs no copy."""
    whole = span(positions)
    return whole if whole.stop - whole.start == len(positions) else positions


def span(index: Index) -> slice:
    """Returns the range from the index's first position to its last."""
    return index if isinstance(index, slice) else slice(int(index[0]), int(index[-1]) + 1)


def shifted(index: Index, origin: int) -> Index:
    """Returns the same positions, counted from `origin`."""
    return slice(index.start - origin, index.stop - origin) if isinstance(index, slice) else index - origin


def paired_rows(weight: Weight, mapping: RowMapping) -> tuple[Tensor, Tensor]:
    """Returns the row numbers that the mapping pairs up: Megatron's, and the HF tensor's."""
    megatron_rows = torch.arange(weight.shape[0])
    hf_rows = torch.arange(len(mapping.matrix(torch.empty(mapping.hf_shape, device="meta"))))
    return _select(megatron_rows, mapping.megatron_rows), _select(hf_rows, mapping.hf_rows)


def _select(tensor: Tensor, rows: StridedRows | None) -> Tensor:
    return rows.of(tensor).flatten(0, 1) if rows else tensor


def to_huggingface(
    tensors: Iterable[tuple[str, Tensor]], weight_mapping: Mapping[str, Weight]
) -> Iterator[tuple[str, Tensor]]:
    """Converts unsharded Megatron tensors to HF tensors, one at a time.

    An HF tensor that is made of several Megatron tensors is yielded once the last of them has arrived.
    """
    unfinished: dict[str, Tensor] = {}
    filled = Counter[str]()
    for key, tensor in tensors:
        weight = weight_mapping[key]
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
    assert not unfinished, f"these tensors were not filled completely: {', '.join(unfinished)}"
