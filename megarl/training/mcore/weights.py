"""Loads this rank's weight shards from Hugging Face (HF) files, and gathers them back into HF tensors.

A *shard* is one of Megatron's `ShardedTensor`s: a view of a parameter, with its key and its offset in the
global tensor.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from megarl.models.architecture import EMBEDDING, Architecture
from megarl.models.file_checks import check_finite, variant_in_files
from megarl.models.mtp import MTP
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.table import Index, read_block, to_huggingface
from megarl.training.mcore.model_chunks import ModelChunk

_EXPERT = re.compile(r"(?<=\.experts\.experts\.)\d+")

# Returns a shard's values, with any LoRA adapters merged in.
type ShardReader = Callable[[ShardedTensor], Tensor]


def shards_by_parameter(chunk: ModelChunk) -> dict[int, list[ShardedTensor]]:
    """Maps each parameter's `id` to its shards. A gated MLP's first layer has two: gate and up."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = chunk.sharded_state_dict(metadata={"singleton_local_shards": True, "dp_cp_group": group})
    return {
        id(entry.data): entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        for name, entry in state.items()
        if "_extra_state" not in name
    }


def shards(chunk: ModelChunk) -> Iterator[ShardedTensor]:
    for parameter_shards in shards_by_parameter(chunk).values():
        yield from parameter_shards


def read_shard(shard: ShardedTensor) -> Tensor:
    return shard.data.detach()


@torch.no_grad()
def gather_weights(
    chunks: list[ModelChunk], model: Architecture, read: ShardReader
) -> Iterator[tuple[str, Tensor]]:
    """Yields this pipeline stage's weights as HF tensors, one at a time. All its ranks must iterate."""
    whole = (item for shard in stage_shards(chunks, model) for item in _gather(shard, read(shard), model))
    yield from to_huggingface(whole, model.weight_mapping)


def stage_shards(chunks: list[ModelChunk], model: Architecture) -> Iterator[ShardedTensor]:
    """Yields this rank's shards of `model`, without the last stage's copy of a tied embedding."""
    for chunk in chunks:
        for shard in shards(chunk):
            is_copy = shard.key == EMBEDDING and not chunk.pre_process
            if not is_copy and (model.mtp or not shard.key.startswith(MTP)):
                yield shard


def _gather(shard: ShardedTensor, values: Tensor, model: Architecture) -> Iterator[tuple[str, Tensor]]:
    """Yields a shard's global tensor. For an expert, it yields one from each expert-parallel rank."""
    expert = _EXPERT.search(shard.key)
    whole = values
    group = (
        parallel_state.get_expert_tensor_parallel_group()
        if expert
        else parallel_state.get_tensor_model_parallel_group()
    )
    for axis, parts in enumerate(shard.axis_fragmentations):
        if parts > 1:
            whole = _all_gather(whole, group).movedim(0, axis).flatten(axis, axis + 1)
    if not expert:
        yield shard.key, whole
        return
    peers = _all_gather(whole, parallel_state.get_expert_model_parallel_group())
    assert model.experts
    experts_per_rank = model.experts.count // len(peers)
    for rank, tensor in enumerate(peers):
        yield _EXPERT.sub(str(rank * experts_per_rank + int(expert[0]) % experts_per_rank), shard.key), tensor


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    if group.size() == 1:
        return tensor[None]
    gathered = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(gathered), tensor.contiguous(), group)
    return gathered


@torch.no_grad()
def load_weights(chunks: list[ModelChunk], folder: Path, model: Architecture, *, critic: bool) -> None:
    """Reads only this rank's shards from the model's files. Quantised ones are dequantised on the device."""
    stored = SafetensorsReader(folder, model.quantization)
    model = variant_in_files(model, stored)
    device = next(chunks[0].parameters()).device

    def read(name: str, block: tuple[Index, ...]) -> Tensor:
        return check_finite(stored.read(name, model.shapes[name], block, device), name, folder)

    for shard in (shard for chunk in chunks for shard in shards(chunk)):
        if not (critic and shard.key.startswith("output_layer.")):
            read_block(model.weight_mapping[shard.key], shard.global_offset, shard.data, read)


@torch.no_grad()
def copy_weights(sources: list[ModelChunk], targets: list[ModelChunk]) -> None:
    """Copies weights between two lists of chunks of one architecture and layout, but for the MTP layer."""
    for source, target in zip(sources, targets, strict=True):
        copied = (shard for shard in shards(source) if not shard.key.startswith(MTP))
        for source_shard, target_shard in zip(copied, shards(target), strict=True):
            target_shard.data.copy_(source_shard.data)
