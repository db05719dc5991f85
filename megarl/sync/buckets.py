"""Packs named tensors into flat messages of bounded size."""

from collections.abc import Iterable, Iterator
from typing import TypedDict

import torch
from torch import Tensor


class Manifest(TypedDict):
    """A bucket's contents, as SGLang's update request names them."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


def buckets(tensors: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """At most `limit` bytes each, except that a larger tensor goes alone."""
    bucket, size = dict[str, Tensor](), 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def flatten(bucket: dict[str, Tensor]) -> tuple[Manifest, Tensor]:
    manifest = Manifest(
        names=list(bucket),
        dtypes=[str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        shapes=[list(tensor.shape) for tensor in bucket.values()],
    )
    parts = [tensor.reshape(-1).view(torch.uint8) for tensor in bucket.values()]
    return manifest, parts[0] if len(parts) == 1 else torch.cat(parts)
