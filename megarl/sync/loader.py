"""An engine rank's part in a delta sync. SGLang calls it as a `custom_weight_loader`."""

import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.sync.deltas import Entry, checksum, decode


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
    """For each entry, how many of its elements this rank holds, and their checksum.

    Only the model's `load_weights` knows how it fuses and shards its tensors. So that is given whole ones,
    with NaN where nothing has changed, while its copies into parameters are made to skip NaN.
    """
    tallies = flat.new_zeros(len(entries), 2, dtype=torch.int64)
    patching = _Patching(model)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        parts = flat.split([entry.size for entry in entries])
        for entry, data, tally in zip(entries, parts, tallies, strict=True):
            patching.tally = tally
            yield entry.name, decode(entry, data)

    with patching:
        model.load_weights(tensors())
    return tallies


class _Patching(TorchDispatchMode):
    """What a model writes in any other way is not tallied, and so fails the check."""

    tally: Tensor  # of the tensor that is being loaded

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._storages = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.copy_.default or not self._is_parameter(args[0]):
            return func(*args, **(kwargs or {}))
        target, source = args[:2]
        torch.where(source.isnan(), target, source.to(target), out=target)
        self.tally[0] += target.numel()
        self.tally[1] += checksum(target.to(source.dtype))
        return target

    def _is_parameter(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._storages
