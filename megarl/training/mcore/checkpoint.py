"""Saves and loads a model and its optimizer. Each rank writes and reads only its own optimizer shards.

Megatron's own formats either gather the optimizer's state on one replica, or tie it to one parallel layout.
Here each optimizer shard is stored as blocks of the global tensors (see `checkpoint_blocks.py`), under the
keys of Megatron's fully reshardable format.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from torch import Tensor

from megarl.models.architecture import EMBEDDING, OUTPUT, Architecture
from megarl.models.mtp import MTP, MTP_PROJECTION
from megarl.training.checkpoint_blocks import Block, BlockReader, boxes, write_blocks
from megarl.training.lora_checkpoint import BaseModelChecksums, checksums_block
from megarl.training.mcore.lora import LoraAdapters
from megarl.training.mcore.model_chunks import ModelChunk
from megarl.training.mcore.optimizer import STATE_NAMES, Optimizer, OptimizerShard
from megarl.training.mcore.weights import shards_by_parameter

_UPDATES_KEY = "updates"


class Checkpointer:
    """Stores only tensors and the update count, so a resume may change layout, layer spec or kind of Adam."""

    def __init__(
        self,
        chunks: list[ModelChunk],
        optimizer: Optimizer,
        model: Architecture,
        timeout: float,
        adapters: LoraAdapters | None,
    ) -> None:
        self._optimizer = optimizer
        self._model = model
        self._model_shards = {
            key: shards for chunk in chunks for key, shards in shards_by_parameter(chunk).items()
        }
        # A router's bias and a frozen indexer are not in the optimizer, but an export needs them.
        self._buffers = [
            shard
            for shard, *_ in self._model_shards.values()
            if (weight := model.weight_mapping.get(shard.key)) and (weight.frozen or not weight.trained)
        ]
        self._base_checksums: list[int] = []  # under LoRA, these are saved instead of the frozen weights
        if adapters:
            self._model_shards |= adapters.shards_by_parameter()
            self._buffers = []
            self._base_checksums = adapters.base_checksums(chunks[0].config.params_dtype)
        # The writer's collectives run beside those of training, so they need a group of their own.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def begin_save(self, folder: Path) -> None:
        """Copies this rank's shards to host memory, and writes them in a thread while training goes on."""
        blocks = [_updates_block(self._optimizer.updates)] if dist.get_rank() == 0 else []
        if self._base_checksums and dist.get_rank() == 0:
            blocks.append(checksums_block(self._base_checksums))
        with self._optimizer.state_on_device():
            for owned in filter(self._is_main_copy, self._optimizer.optimizer_shards()):
                blocks += map(_on_host, self._blocks(owned, owned.weights, owned.state()))
        blocks += [_on_host(_as_block(shard)) for shard in self._buffers if is_main_replica(shard.replica_id)]

        def write() -> None:
            try:
                write_blocks(blocks, folder, self._group)
            finally:
                blocks.clear()

        self._writing = self._writer.submit(write)

    def is_written(self) -> bool:
        return self._writing is None or self._writing.done()

    def finish_save(self) -> None:
        assert self._writing
        writing, self._writing = self._writing, None
        writing.result()

    def load(self, folder: Path) -> None:
        checkpoint = BlockReader(folder)
        if self._base_checksums:
            stored = BaseModelChecksums(checkpoint, self._model)
            for key, found in zip(self._model.weight_mapping, self._base_checksums, strict=True):
                stored.check(key, found)
        self._load_optimizer_shards(checkpoint)
        self._optimizer.gather_weights()
        self._optimizer.set_updates(_read_updates(checkpoint))

    def _load_optimizer_shards(self, checkpoint: BlockReader) -> None:
        def is_stored(shard: ShardedTensor) -> bool:
            """An MTP layer that has not trained so far keeps the values of the model's files."""
            return MTP_PROJECTION in checkpoint or not shard.key.startswith(MTP)

        optimizer_shards = [
            each
            for each in self._optimizer.optimizer_shards()
            if is_stored(self._model_shards[id(each.parameter)][0])
        ]
        # Zeros, since no block covers the vocabulary's padding.
        states = [
            {name: torch.zeros(len(optimizer_shard.weights)) for name in STATE_NAMES}
            for optimizer_shard in optimizer_shards
        ]
        blocks = [_as_block(shard) for shard in self._buffers if is_stored(shard)]
        for optimizer_shard, state in zip(optimizer_shards, states, strict=True):
            blocks += self._blocks(optimizer_shard, optimizer_shard.weights, state)
        checkpoint.read(blocks)
        with self._optimizer.state_on_device():
            for optimizer_shard, state in zip(optimizer_shards, states, strict=True):
                optimizer_shard.set_state(state)

    def _is_main_copy(self, optimizer_shard: OptimizerShard) -> bool:
        """Returns False for a duplicate, such as a norm on a second TP rank or a tied embedding's copy."""
        *model_parallel, _ = self._model_shards[id(optimizer_shard.parameter)][0].replica_id
        return not any(model_parallel) and not optimizer_shard.is_replica

    def _blocks(
        self, optimizer_shard: OptimizerShard, weights: Tensor, state: dict[str, Tensor]
    ) -> Iterator[Block]:
        """Cuts the flat `weights` and `state` of an optimizer shard into blocks of the global tensors."""
        by_prefix = {"": weights} | {f"optimizer.state.{name}.": state[name] for name in STATE_NAMES}
        # A parameter may consist of several model shards in a row. `start` is relative to the current one.
        start = optimizer_shard.start
        for shard in self._model_shards[id(optimizer_shard.parameter)]:
            shape, real_elements = self._without_padding(shard)
            first = max(0, start)
            stop = min(real_elements, start + len(weights))
            position = first - start
            for offset, sizes in boxes(shard.local_shape, first, stop):
                offset = tuple(map(sum, zip(offset, shard.global_offset, strict=True)))
                for prefix, flat in by_prefix.items():
                    data = flat[position : position + math.prod(sizes)].view(sizes)
                    yield Block(prefix + shard.key, shape, offset, data)
                position += math.prod(sizes)
            start -= math.prod(shard.local_shape)

    def _without_padding(self, shard: ShardedTensor) -> tuple[tuple[int, ...], int]:
        """Returns the global shape and the shard's number of elements, without vocabulary padding."""
        rows, *others = shard.global_shape
        if shard.key in (EMBEDDING, OUTPUT):
            rows = min(rows, self._model.vocab)
        own_rows = min(shard.local_shape[0], rows - shard.global_offset[0])
        return (rows, *others), own_rows * math.prod(shard.local_shape[1:])


def _as_block(shard: ShardedTensor) -> Block:
    return Block(shard.key, tuple(shard.global_shape), tuple(shard.global_offset), shard.data)


def _on_host(block: Block) -> Block:
    return replace(block, data=block.data.detach().to("cpu", copy=True))


def _updates_block(updates: int) -> Block:
    return Block(_UPDATES_KEY, (1,), (0,), torch.tensor([updates]))


def _read_updates(checkpoint: BlockReader) -> int:
    if _UPDATES_KEY not in checkpoint:  # a checkpoint of format version 1
        return dist_checkpointing.load_common_state_dict(str(checkpoint.folder))[_UPDATES_KEY]
    count = _updates_block(0)
    checkpoint.read([count])
    return int(count.data)
