"""Packs named tensors into buckets, the flat messages of bounded size that a weight sync sends."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

import torch
from torch import Tensor

# SGLang fuses these two tensors of a layer, and silently drops one that comes without the other.
_FUSED_PAIR = ("q_a_proj", "kv_a_proj_with_mqa")


class BucketManifest(TypedDict):
    """Describes a bucket's tensors, in the fields of SGLang's request to update weights."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


def fused_name(name: str) -> str:
    """Returns one name for both tensors of a pair that SGLang fuses. Other names stay as they are."""
    return name.replace(f".{_FUSED_PAIR[0]}.", f".{_FUSED_PAIR[1]}.")


def _load_units(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yields the sets of tensors that an engine must load in one call.

    Most tensors go alone. One of a fused pair is held back until the other comes, or until the end.
    """
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        unit = fused_name(name)
        if unit in waiting:
            yield waiting.pop(unit) | {name: tensor}
        elif f".{_FUSED_PAIR[1]}." in unit:
            waiting[unit] = {name: tensor}
        else:
            yield {name: tensor}
    yield from waiting.values()


def pack_buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Yields buckets of at most `limit` bytes. A tensor or fused pair that is larger goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for unit in _load_units(tensors):
        unit_size = sum(tensor.nbytes for tensor in unit.values())
        if bucket and size + unit_size > limit:
            yield bucket
            bucket, size = {}, 0
        bucket |= unit
        size += unit_size
    if bucket:
        yield bucket


def flatten(bucket: dict[str, Tensor]) -> tuple[BucketManifest, Tensor]:
    """Returns the bucket's manifest, and the bytes of all its tensors in one flat tensor."""
    # The widest elements go first, so that each tensor starts where SGLang can view it.
    bucket = dict(sorted(bucket.items(), key=lambda item: -item[1].itemsize))
    manifest = BucketManifest(
        names=list(bucket),
        dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        shapes=[list(tensor.shape) for tensor in bucket.values()],
    )
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in bucket.values()]
    return manifest, parts[0] if len(parts) == 1 else torch.cat(parts)
