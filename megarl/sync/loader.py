"""An engine rank's part in a delta sync. SGLang calls it as a `custom_weight_loader`."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.sync.deltas import Entry, count_and_checksum, decode


def load_delta(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """Receives one broadcast from the actor, applies it, and answers with checksums."""
    [(text, token)] = named_tensors  # SGLang has put the tensor on this rank's device
    header = json.loads(text)
    entries = [Entry(**entry) for entry in header["entries"]]
    group = dist.distributed_c10d._resolve_process_group(header["group"])
    flat = token.new_empty(sum(entry.size for entry in entries), dtype=torch.uint8)
    dist.broadcast(flat, group=group, group_src=0)
    dist.all_reduce(apply_delta(model, entries, flat), group=group)


@torch.no_grad()
def apply_delta(model: Any, entries: list[Entry], flat: Tensor) -> Tensor:
    """For each entry, the `count_and_checksum` of the elements that this rank holds.

    Only the model's `load_weights` knows how it fuses and shards its tensors. So that is given whole ones,
    with NaN where nothing has changed, while its copies into parameters are made to skip NaN.
    """
    tallies = flat.new_zeros(len(entries), 2, dtype=torch.int64)
    patching = _Patching(model)
    parts = flat.split([entry.size for entry in entries])
    decoded = [decode(entry, data) for entry, data in zip(entries, parts, strict=True)]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for entry, tensor, tally in zip(entries, decoded, tallies, strict=True):
            patching.expect(tensor, tally)
            # Without this mark, some loaders copy on other threads, which the patching does not reach.
            tensor._sglang_runai_streamer_tensor = True  # type: ignore[attr-defined]
            yield entry.name, tensor

    with patching:
        model.load_weights(tensors())
    return tallies


class _Patching(TorchDispatchMode):
    """What a model writes in any other way is not tallied, and so fails the check."""

    _latest: Tensor

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._parameters = {_address(parameter) for parameter in model.parameters()}
        self._tallies: dict[int, Tensor] = {}  # by the address of their tensors

    def expect(self, tensor: Tensor, tally: Tensor) -> None:
        """A copy counts for the tensor that it is a view of; any other, for the one that came last."""
        self._latest = self._tallies[_address(tensor)] = tally

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.copy_.default or _address(args[0]) not in self._parameters:
            return func(*args, **(kwargs or {}))
        target, source = args[:2]
        torch.where(source.isnan(), target, source.to(target), out=target)
        self._tallies.get(_address(source), self._latest).add_(count_and_checksum(target.to(source.dtype)))
        return target


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
