"""Encodes the changed elements of a bucket as bytes, and verifies with checksums that they have arrived.

Before it is encoded and after it is decoded, a *delta* is a bucket with NaN for each unchanged element. The
work is done on the flat bucket, so the number of GPU operations does not grow with the number of tensors.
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

from megarl.sync.buckets import BucketManifest, flatten, fused_name

_BLOCK = 2**16  # elements. A position is sent as 16 bits within its block
_MAX_SPARSE_FRACTION = 0.25  # if more of a section's elements have changed, the whole section is sent
_CHUNK = 2**24  # elements that a checksum converts to 32 bits at a time
CHECKSUM_MODULUS = 2**32


class DeltaHeader(TypedDict):
    """Describes an encoded delta. A *section* is a run of the bucket's tensors that have the same dtype."""

    manifest: BucketManifest
    changes: list[int | None]  # each section's number of changed elements, or None if it is sent whole
    sizes: list[int]  # each section's bytes in the message


def encode(bucket: dict[str, Tensor]) -> tuple[DeltaHeader, Tensor]:
    """Returns a delta's header and message. It waits for the GPU once a section, to learn the size."""
    manifest, flat = flatten(bucket)
    sections = list(_sections(manifest))
    raw = flat.split([dtype.itemsize * sum(lengths) for dtype, lengths in sections])
    encoded = [_encode_section(data.view(dtype)) for data, (dtype, _) in zip(raw, sections, strict=True)]
    changes, parts = zip(*encoded, strict=True)
    header = DeltaHeader(manifest=manifest, changes=list(changes), sizes=[len(shard) for shard in parts])
    return header, parts[0] if len(parts) == 1 else torch.cat(parts)


def decode(header: DeltaHeader, message: Tensor) -> dict[str, Tensor]:
    manifest = header["manifest"]
    tensors: list[Tensor] = []
    sections = zip(_sections(manifest), header["changes"], message.split(header["sizes"]), strict=True)
    for (dtype, lengths), changes, data in sections:
        tensors += _decode_section(data, dtype, sum(lengths), changes).split(lengths)
    described = zip(manifest["names"], manifest["shapes"], tensors, strict=True)
    return {name: tensor.view(shape) for name, shape, tensor in described}


def _sections(manifest: BucketManifest) -> Iterator[tuple[torch.dtype, list[int]]]:
    """Yields each section's dtype, and the number of elements in each of its tensors."""
    described = zip(manifest["dtypes"], manifest["shapes"], strict=True)
    for dtype, run in itertools.groupby(described, key=lambda pair: pair[0]):
        yield getattr(torch, dtype), [math.prod(shape) for _, shape in run]


def _encode_section(values: Tensor) -> tuple[int | None, Tensor]:
    """Returns the number of changed elements, and the section's bytes.

    The bytes are each block's number of changes, then their positions in their blocks, then the new values.
    """
    blocks = math.ceil(len(values) / _BLOCK)
    changed = values.new_zeros(blocks * _BLOCK, dtype=torch.bool)
    torch.eq(values, values, out=changed[: len(values)])  # false for NaN alone
    # In two steps, because a sum first widens all of its input to the type of its result.
    partial_counts = changed.view(torch.uint8).view(blocks, -1, 128).sum(2, dtype=torch.uint8)
    counts = partial_counts.sum(1, dtype=torch.int32)
    changes = int(counts.sum())
    if changes > _MAX_SPARSE_FRACTION * len(values):
        return None, values.view(torch.uint8)
    parts = [counts]
    if changes:
        positions = changed.nonzero_static(size=changes).flatten()
        parts += [positions.to(torch.uint16), values[positions]]  # the cast keeps the low 16 bits
    return changes, torch.cat([shard.view(torch.uint8) for shard in parts])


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


def checksum(tensor: Tensor) -> Tensor:
    """Returns two numbers: how many elements are not zero, and a hash to be taken modulo `CHECKSUM_MODULUS`.

    The hash is the sum of x(2x + 1), where x is an element's bits as an integer. Since it is a sum, the
    checksums of a tensor's shards add up to the tensor's own, however it is sharded. The polynomial gives no
    two elements the same value, and errors in opposite directions do not cancel as they would in a plain sum.
    Zeros add to neither number, because an engine pads with them, and has them in place of a bias that
    another rank adds.
    """

    def of_chunk(bits: Tensor) -> Tensor:
        wide = bits.to(torch.int32, copy=True)
        total = wide.addcmul_(wide, wide, value=2).sum(dtype=torch.int32)
        return torch.stack([bits.count_nonzero(), total])

    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)
    return functools.reduce(torch.add, map(of_chunk, bits.reshape(-1).split(_CHUNK)))


def accepted_checksums(tensor: Tensor) -> Tensor:
    """Returns two checksums end to end: the tensor's own, and its checksum once rounded to bfloat16.

    SGLang chooses its parameters' dtypes itself, and rounds some tensors that are published in float32.
    """
    exact = checksum(tensor)
    rounded = checksum(tensor.bfloat16().float()) if tensor.dtype == torch.float32 else exact
    return torch.cat([exact, rounded])


class ShardChecksums:
    """Adds up each tensor's `accepted_checksums` from its shards, without waiting for the GPU."""

    def __init__(self, names: Iterable[str], device: torch.device) -> None:
        self._rows = {name: row for row, name in enumerate(names)}
        self._totals = torch.zeros(len(self._rows), 4, dtype=torch.int64, device=device)

    def add(self, name: str, shard: Tensor) -> None:
        self._totals[self._rows[name]].add_(accepted_checksums(shard))

    def over_all_ranks(self) -> dict[str, list[int]]:
        """Returns the checksums of the whole tensors, by name. All ranks must call this."""
        dist.all_reduce(self._totals)
        return dict(zip(self._rows, self._totals.tolist(), strict=True))


def find_mismatches(expected: dict[str, list[int]], held: dict[str, list[int]]) -> list[str]:
    """Returns the names of the tensors in which the engines differ from the actor.

    `expected` has one or more accepted checksums of each tensor, end to end. `held` has the engines'
    checksums, summed over all of their ranks.
    """
    units = defaultdict(list)  # an engine has one checksum for the tensors that it fuses
    for name, engine_checksum in held.items():
        units[fused_name(name)].append(engine_checksum + expected[name])
    names = []
    for name, rows in units.items():
        totals = [sum(column) for column in zip(*rows, strict=True)]
        engine_total, *accepted = itertools.batched(totals, 2)
        if not any(_is_whole_copies(engine_total, actor_total) for actor_total in accepted):
            names.append(name)
    return names


def _is_whole_copies(engines: tuple[int, ...], actor: tuple[int, ...]) -> bool:
    """Returns whether the engines' checksum is a whole multiple of the actor's.

    However the engines shard or replicate a tensor, all their ranks together must hold whole copies of it.
    """
    engine_count, engine_hash = engines
    actor_count, actor_hash = actor
    copies, rest = divmod(engine_count, actor_count) if actor_count else (1, engine_count)
    return copies > 0 and rest == 0 and (engine_hash - copies * actor_hash) % CHECKSUM_MODULUS == 0
