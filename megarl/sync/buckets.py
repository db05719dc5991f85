"""Packs named tensors into flat messages of bounded size."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

import torch
from torch import Tensor

# SGLang joins these two of a layer, and silently drops one that comes without the other.
_PAIR = ("q_a_proj", "kv_a_proj_with_mqa")


class Manifest(TypedDict):
    """A bucket's contents, as SGLang's update request names them."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


def unit_of(name: str) -> str:
    """A name that the tensors share which an engine must load in one call."""
    return name.replace(f".{_PAIR[0]}.", f".{_PAIR[1]}.")


def units(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Each tensor alone, but one of a pair waits for the other; till the end, if the model has none."""
    waiting: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors:
        unit = unit_of(name)
        if unit in waiting:
            yield waiting.pop(unit) | {name: tensor}
        elif f".{_PAIR[1]}." in unit:
            waiting[unit] = {name: tensor}
        else:
            yield {name: tensor}
    yield from waiting.values()


def buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """At most `limit` bytes each, except that a larger unit goes alone."""
    bucket, size = dict[str, Tensor](), 0
    for unit in units(tensors):
        more = sum(tensor.nbytes for tensor in unit.values())
        if bucket and size + more > limit:
            yield bucket
            bucket, size = {}, 0
        bucket |= unit
        size += more
    if bucket:
        yield bucket


def flatten(bucket: dict[str, Tensor]) -> tuple[Manifest, Tensor]:
    # The widest elements go first, so that each tensor starts where SGLang can view it.
    bucket = dict(sorted(bucket.items(), key=lambda item: -item[1].itemsize))
    manifest = Manifest(
        names=list(bucket),
        dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        shapes=[list(tensor.shape) for tensor in bucket.values()],
    )
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in bucket.values()]
    return manifest, parts[0] if len(parts) == 1 else torch.cat(parts)
