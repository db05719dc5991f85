"""What an engine's rank does in a delta sync. SGLang calls `load_delta` as a `custom_weight_loader`."""

import bisect
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.sync.deltas import DeltaHeader, checksum, decode


def load_delta(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """Receives one broadcast from the actor, applies it, and answers with checksums."""
    [(text, placeholder)] = named_tensors  # SGLang has put the tensor on this rank's device
    request = json.loads(text)
    group = dist.distributed_c10d._resolve_process_group(request["group"])
    message = placeholder.new_empty(sum(request["header"]["sizes"]), dtype=torch.uint8)
    dist.broadcast(message, group=group, group_src=0)
    dist.all_reduce(apply_delta(model, request["header"], message), group=group)


@torch.no_grad()
def apply_delta(model: Any, header: DeltaHeader, message: Tensor) -> Tensor:
    """Writes a delta into the model. Returns, for each tensor, the checksum of the part that this rank holds.

    Only the model's `load_weights` knows how it fuses and shards its tensors. So it is given whole tensors,
    with NaN where nothing has changed, and its copies into parameters are made to skip NaN.
    """
    bucket = decode(header, message)
    checksums = message.new_zeros(len(bucket), 2, dtype=torch.int64)
    copy_mode = _DeltaCopyMode(model)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for (name, tensor), total in zip(bucket.items(), checksums, strict=True):
            copy_mode.expect(tensor, total)
            # Without this mark, some loaders copy on other threads, which the mode does not reach.
            tensor._sglang_runai_streamer_tensor = True  # type: ignore[attr-defined]
            yield name, tensor

    with copy_mode:
        model.load_weights(tensors())
    return checksums


class _DeltaCopyMode(TorchDispatchMode):
    """Makes each `copy_` into a parameter skip NaN, and adds the result to its source tensor's checksum.

    What a model writes in any other way adds to no checksum, and so fails the verification.
    """

    _latest_checksum: Tensor

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._parameters = {_address(parameter) for parameter in model.parameters()}
        self._spans: list[tuple[int, int, Tensor]] = []  # each tensor's start, end and checksum, by address

    def expect(self, tensor: Tensor, total: Tensor) -> None:
        """Notes that copies from `tensor` may follow, whose checksums are to be added to `total`."""
        span = (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, total)
        bisect.insort(self._spans, span, key=lambda span: span[0])
        self._latest_checksum = total

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.copy_.default or _address(args[0]) not in self._parameters:
            return func(*args, **(kwargs or {}))
        target, source = args[:2]
        torch.where(source.isnan(), target, source.to(target), out=target)
        self._checksum_of(source).add_(checksum(target.to(source.dtype)))
        return target

    def _checksum_of(self, source: Tensor) -> Tensor:
        """Finds the tensor that `source` is a view of. If there is none, it counts for the latest tensor."""
        address = source.data_ptr()
        start, end, total = self._spans[bisect.bisect(self._spans, address, key=lambda span: span[0]) - 1]
        return total if start <= address < end else self._latest_checksum


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
