"""An engine rank's part in a delta sync. SGLang calls it as a `custom_weight_loader`."""

import bisect
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.sync.deltas import Header, decode, tally


def load_delta(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """Receives one broadcast from the actor, applies it, and answers with checksums."""
    [(text, token)] = named_tensors  # SGLang has put the tensor on this rank's device
    request = json.loads(text)
    group = dist.distributed_c10d._resolve_process_group(request["group"])
    message = token.new_empty(sum(request["header"]["sizes"]), dtype=torch.uint8)
    dist.broadcast(message, group=group, group_src=0)
    dist.all_reduce(apply_delta(model, request["header"], message), group=group)


@torch.no_grad()
def apply_delta(model: Any, header: Header, message: Tensor) -> Tensor:
    """Returns, for each tensor of the header, the `tally` of the elements that this rank holds.

    Only the model's `load_weights` knows how it fuses and shards its tensors. So that is given whole ones,
    with NaN where nothing has changed, while its copies into parameters are made to skip NaN.
    """
    bucket = decode(header, message)
    tallies = message.new_zeros(len(bucket), 2, dtype=torch.int64)
    patching = _Patching(model)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for (name, tensor), total in zip(bucket.items(), tallies, strict=True):
            patching.expect(tensor, total)
            # Without this mark, some loaders copy on other threads, which the patching does not reach.
            tensor._sglang_runai_streamer_tensor = True  # type: ignore[attr-defined]
            yield name, tensor

    with patching:
        model.load_weights(tensors())
    return tallies


class _Patching(TorchDispatchMode):
    """What a model writes in any other way is not tallied, and so fails the check."""

    _latest: Tensor

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._parameters = {_address(parameter) for parameter in model.parameters()}
        self._spans: list[tuple[int, int, Tensor]] = []  # each tensor's start, end and tally, by address

    def expect(self, tensor: Tensor, total: Tensor) -> None:
        span = (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, total)
        bisect.insort(self._spans, span, key=lambda span: span[0])
        self._latest = total

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.copy_.default or _address(args[0]) not in self._parameters:
            return func(*args, **(kwargs or {}))
        target, source = args[:2]
        torch.where(source.isnan(), target, source.to(target), out=target)
        self._tally_of(source).add_(tally(target.to(source.dtype)))
        return target

    def _tally_of(self, source: Tensor) -> Tensor:
        """A copy counts for the tensor that it is a view of; any other, for the one that came last."""
        address = source.data_ptr()
        start, end, total = self._spans[bisect.bisect(self._spans, address, key=lambda span: span[0]) - 1]
        return total if start <= address < end else self._latest


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
