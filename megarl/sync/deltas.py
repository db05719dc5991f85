"""A bucket's changed elements as bytes, and a checksum that does not depend on how a tensor is sharded.

Before it is encoded and after it is decoded, a delta is a bucket with NaN for each unchanged element.
The work is done on the flat bucket, so the number of GPU operations does not grow with that of its tensors.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.sync.buckets import Manifest, flatten, unit_of

_BLOCK = 2**16  # elements. A position is sent as 16 bits within its block
_DENSE = 0.25  # the share of changed elements above which a section goes whole
_CHUNK = 2**24  # elements that a checksum widens at a time
CHECKSUM_MODULUS = 2**32


class Header(TypedDict):
    """Describes an encoded bucket. A section is a run of its tensors that have the same dtype."""

    manifest: Manifest
    changes: list[int | None]  # for each section; None if it goes whole
    sizes: list[int]  # likewise, in bytes


def encode(bucket: dict[str, Tensor]) -> tuple[Header, Tensor]:
    """Waits for the GPU once a section, to learn how large the message is."""
    manifest, flat = flatten(bucket)
    sections = list(_sections(manifest))
    raw = flat.split([dtype.itemsize * sum(lengths) for dtype, lengths in sections])
    encoded = [_encode_section(data.view(dtype)) for data, (dtype, _) in zip(raw, sections, strict=True)]
    changes, parts = zip(*encoded, strict=True)
    header = Header(manifest=manifest, changes=list(changes), sizes=[len(part) for part in parts])
    return header, parts[0] if len(parts) == 1 else torch.cat(parts)


def decode(header: Header, message: Tensor) -> dict[str, Tensor]:
    manifest, tensors = header["manifest"], list[Tensor]()
    sections = zip(_sections(manifest), header["changes"], message.split(header["sizes"]), strict=True)
    for (dtype, lengths), changes, data in sections:
        tensors += _decode_section(data, dtype, sum(lengths), changes).split(lengths)
    described = zip(manifest["names"], manifest["shapes"], tensors, strict=True)
    return {name: tensor.view(shape) for name, shape, tensor in described}


def _sections(manifest: Manifest) -> Iterator[tuple[torch.dtype, list[int]]]:
    """The dtype of each, and the number of elements in each of its tensors."""
    described = zip(manifest["dtypes"], manifest["shapes"], strict=True)
    for dtype, run in itertools.groupby(described, key=lambda pair: pair[0]):
        yield getattr(torch, dtype), [math.prod(shape) for _, shape in run]


def _encode_section(values: Tensor) -> tuple[int | None, Tensor]:
    """The bytes are each block's number of changes, their positions in their blocks, and the new values."""
    blocks = math.ceil(len(values) / _BLOCK)
    changed = values.new_zeros(blocks * _BLOCK, dtype=torch.bool)
    torch.eq(values, values, out=changed[: len(values)])  # false for NaN alone
    # In two steps, because a sum first widens all of its input to the type of its result.
    partial_counts = changed.view(torch.uint8).view(blocks, -1, 128).sum(2, dtype=torch.uint8)
    counts = partial_counts.sum(1, dtype=torch.int32)
    changes = int(counts.sum())
    if changes > _DENSE * len(values):
        return None, values.view(torch.uint8)
    parts = [counts]
    if changes:
        positions = changed.nonzero_static(size=changes).flatten()
        parts += [positions.to(torch.uint16), values[positions]]  # the cast keeps the low 16 bits
    return changes, torch.cat([part.view(torch.uint8) for part in parts])


def _decode_section(data: Tensor, dtype: torch.dtype, length: int, changes: int | None) -> Tensor:
    if changes is None:
        return _read(data, dtype)
    values = data.new_full([length], math.nan, dtype=dtype)
    if changes:
        blocks = math.ceil(length / _BLOCK)
        counts, offsets, new = data.split([4 * blocks, 2 * changes, dtype.itemsize * changes])
        block = torch.repeat_interleave(_read(counts, torch.int32).long(), output_size=changes)
        values[block * _BLOCK + _read(offsets, torch.uint16).long()] = _read(new, dtype)
    return values


def _read(data: Tensor, dtype: torch.dtype) -> Tensor:
    is_aligned = data.storage_offset() % dtype.itemsize == 0
    return (data if is_aligned else data.clone()).view(dtype)


def tally(tensor: Tensor) -> Tensor:
    """The number of elements that are not zero, and a checksum to be taken modulo `CHECKSUM_MODULUS`.

    The checksum is the sum of x(2x + 1) over the elements' bits. A sum, so that the tallies of a tensor's
    shards add up to its own. Of that polynomial, because no two elements give it the same value, and steps up
    and down do not cancel as they do in a plain sum. Zeros add to neither number: an engine pads with them,
    and has them for a bias that another rank adds.
    """

    def of_chunk(bits: Tensor) -> Tensor:
        wide = bits.to(torch.int32, copy=True)
        checksum = wide.addcmul_(wide, wide, value=2).sum(dtype=torch.int32)
        return torch.stack([bits.count_nonzero(), checksum])

    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)
    return functools.reduce(torch.add, map(of_chunk, bits.reshape(-1).split(_CHUNK)))


def accepted_tallies(tensor: Tensor) -> Tensor:
    """Two tallies end to end: that of the tensor as it is, and that of an engine which holds it in bfloat16.

    SGLang chooses its parameters' dtypes itself, and rounds some tensors that are published in float32.
    """
    exact = tally(tensor)
    return torch.cat([exact, tally(tensor.bfloat16().float()) if tensor.dtype == torch.float32 else exact])


class Tallies:
    """Adds up the `accepted_tallies` of a model's tensors from their parts, without waiting for the GPU."""

    def __init__(self, names: Iterable[str], device: torch.device) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._totals = torch.zeros(len(self._places), 4, dtype=torch.int64, device=device)

    def add(self, name: str, part: Tensor) -> None:
        self._totals[self._places[name]].add_(accepted_tallies(part))

    def over_all_ranks(self) -> dict[str, list[int]]:
        """All ranks must call this."""
        dist.all_reduce(self._totals)
        return dict(zip(self._places, self._totals.tolist(), strict=True))


def mismatched(expected: dict[str, list[int]], held: dict[str, list[int]]) -> list[str]:
    """The tensors that the engines hold otherwise than we do.

    `expected` has one or more tallies of each, end to end. `held` has the sums over the engines' ranks.
    """
    units = defaultdict(list)  # an engine tallies as one the tensors that it joins
    for name, theirs in held.items():
        units[unit_of(name)].append(theirs + expected[name])
    names = []
    for name, rows in units.items():
        total, *accepted = itertools.batched(map(sum, zip(*rows, strict=True)), 2)
        if not any(_is_whole_copies(total, ours) for ours in accepted):
            names.append(name)
    return names


def _is_whole_copies(theirs: tuple[int, ...], ours: tuple[int, ...]) -> bool:
    """However they shard or replicate a tensor, all engines' ranks together hold whole copies of it."""
    (elements, their_checksum), (size, own_checksum) = theirs, ours
    copies, rest = divmod(elements, size) if size else (1, elements)
    return copies > 0 and not rest and not (their_checksum - copies * own_checksum) % CHECKSUM_MODULUS
