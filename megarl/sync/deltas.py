"""The changed elements of a tensor as bytes, and a checksum that does not depend on how it is sharded."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.sync.buckets import unit_of

_BLOCK = 2**16  # elements. A position is sent as 16 bits within its block
_DENSE = 0.25  # the share of changed elements above which a tensor goes whole
_CHUNK = 2**22  # elements that a checksum widens at a time
CHECKSUM_MODULUS = 2**32


@dataclass(frozen=True)
class Entry:
    """One tensor of a message."""

    name: str
    dtype: str
    shape: list[int]
    changes: int | None  # None if it goes whole
    size: int  # in bytes


def encode(name: str, tensor: Tensor, changed: Tensor) -> tuple[Entry, Tensor]:
    """The bytes are each block's number of changes, their positions in their blocks, and the new values."""
    values, changes = tensor.reshape(-1), int(changed.count_nonzero())
    is_dense = changes > _DENSE * len(values)
    parts = [values]
    if not is_dense:
        positions = changed.reshape(-1).nonzero().flatten()
        counts = torch.bincount(positions // _BLOCK, minlength=math.ceil(len(values) / _BLOCK))
        parts = [counts.int(), (positions % _BLOCK).to(torch.uint16), values[positions]]
    data = torch.cat([part.view(torch.uint8) for part in parts if len(part)])
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Entry(name, dtype, list(tensor.shape), None if is_dense else changes, len(data)), data


def decode(entry: Entry, data: Tensor) -> Tensor:
    """The tensor, with NaN for each element that has not changed."""
    dtype, elements = getattr(torch, entry.dtype), math.prod(entry.shape)
    if entry.changes is None:
        return _read(data, dtype).view(entry.shape)
    tensor = torch.full(entry.shape, math.nan, dtype=dtype, device=data.device)
    if entry.changes:
        blocks = math.ceil(elements / _BLOCK)
        counts, offsets, values = data.split([4 * blocks, 2 * entry.changes, dtype.itemsize * entry.changes])
        block = torch.repeat_interleave(_read(counts, torch.int32).long(), output_size=entry.changes)
        tensor.view(-1)[block * _BLOCK + _read(offsets, torch.uint16).long()] = _read(values, dtype)
    return tensor


def checksum(tensor: Tensor) -> Tensor:
    """The sum of x(2x + 1) over the elements' bits, to be taken modulo `CHECKSUM_MODULUS`.

    A sum, so that those of a tensor's shards add up to its own. Of that polynomial, because no two elements
    give it the same value, and steps up and down do not cancel as they do in a plain sum.
    """
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)
    for chunk in bits.reshape(-1).split(_CHUNK):
        wide = chunk.to(torch.int32, copy=True)
        total += wide.sum(dtype=torch.int32)
        total += 2 * wide.mul_(wide).sum(dtype=torch.int32)
    return total


def count_and_checksum(tensor: Tensor) -> Tensor:
    """Zeros add to neither: an engine pads with them, and has them for a bias that another rank adds."""
    return torch.stack([tensor.count_nonzero(), checksum(tensor)])


def tally(bucket: dict[str, Tensor]) -> dict[str, list[int]]:
    rows = torch.stack([count_and_checksum(tensor) for tensor in bucket.values()]).tolist()
    return dict(zip(bucket, rows, strict=True))


def mismatched(expected: dict[str, list[int]], tallies: list[list[int]]) -> list[str]:
    """The tensors that the engines hold otherwise than we do, from the sum of their ranks' tallies."""
    units = defaultdict(list)  # an engine tallies as one the tensors that it joins
    for (name, own), theirs in zip(expected.items(), tallies, strict=True):
        units[unit_of(name)].append(own + theirs)
    names = []
    for name, rows in units.items():
        size, own_checksum, elements, their_checksum = map(sum, zip(*rows, strict=True))
        # However they shard or replicate it, all engines' ranks together hold whole copies of a tensor.
        copies, rest = divmod(elements, size) if size else (1, elements)
        if not copies or rest or (their_checksum - copies * own_checksum) % CHECKSUM_MODULUS:
            names.append(name)
    return names


def _read(data: Tensor, dtype: torch.dtype) -> Tensor:
    return data.clone().view(dtype)  # the copy is aligned
