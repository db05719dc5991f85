"""Remembers the weights that the engines were last sent, so that a delta sync can send only the changes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.table import Weight, paired_rows
from megarl.training.device import pinned_bytes, synchronize, to_device
from megarl.training.mcore.model_chunks import ModelChunk
from megarl.training.mcore.weights import ShardReader, gather_weights, stage_shards

_ALIGNMENT = 8  # bytes, so that a copy of any dtype can follow any other


@dataclass(frozen=True)
class _ShardCopy:
    values: Tensor  # in host memory
    rows: list[tuple[str, slice | Tensor]]  # each HF tensor's name, and the shard's rows that belong to it


class WeightSnapshot:
    """A copy of this rank's shards in pinned host memory. Only one rank copies a replicated shard."""

    def __init__(self, chunks: list[ModelChunk], model: Architecture, read: ShardReader) -> None:
        self._chunks, self._model, self._read = chunks, model, read
        shards = [shard for shard in stage_shards(chunks, model) if is_main_replica(shard.replica_id)]
        sizes = [math.ceil(read(shard).nbytes / _ALIGNMENT) * _ALIGNMENT for shard in shards]
        self._memory = pinned_bytes(sum(sizes))
        self._copies: dict[tuple[str, tuple[int, ...]], _ShardCopy] = {}
        for shard, space in zip(shards, self._memory.split(sizes), strict=True):
            current = read(shard)
            values = space[: current.nbytes].view(current.dtype).view(current.shape)
            values.copy_(current, non_blocking=True)
            rows = list(
                _rows_by_hf_tensor(model.weight_mapping[shard.key], shard.global_offset[0], len(current))
            )
            self._copies[shard.key, shard.global_offset] = _ShardCopy(values, rows)
        synchronize()

    @torch.no_grad()
    def advance(self, observe: Callable[[str, Tensor], None]) -> Iterator[tuple[str, Tensor]]:
        """Gathers weights like `gather_weights`, with NaN for unchanged elements, and updates the snapshot.

        All ranks of a pipeline stage must iterate over the result. No rank sees the others' unchanged
        elements, so each calls `observe` with its own pieces of the HF tensors, for the sync's checksums.
        Across all ranks, every element is observed exactly once.
        """

        def read_changes(shard: ShardedTensor) -> Tensor:
            current = self._read(shard)
            copy = self._copies.get((shard.key, shard.global_offset))
            if copy is None:  # a replica, from which the sending rank never gathers
                return current
            for name, rows in copy.rows:
                observe(name, current[rows])
            # Compare bits, since 0 and -0 are equal as numbers.
            bits = torch.int16 if current.itemsize == 2 else torch.int32
            unchanged = current.view(bits) == copy.values.to(current.device, non_blocking=True).view(bits)
            copy.values.copy_(current, non_blocking=True)
            return current.masked_fill(unchanged, math.nan)

        yield from gather_weights(self._chunks, self._model, read_changes)
        synchronize()


def _rows_by_hf_tensor(weight: Weight, first: int, count: int) -> Iterator[tuple[str, slice | Tensor]]:
    """Splits a shard of `count` rows from row `first` on by HF tensor. Vocabulary padding is left out."""
    for mapping in weight.mappings:
        rows = paired_rows(weight, mapping)[0] - first
        rows = rows[(rows >= 0) & (rows < count)]
        if len(rows):
            start, stop = int(rows[0]), int(rows[-1]) + 1
            yield mapping.hf_name, slice(start, stop) if stop - start == len(rows) else to_device(rows)
