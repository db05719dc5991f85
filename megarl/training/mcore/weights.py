"""This rank's Megatron shards, and gathering them into Hugging Face tensors."""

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
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.table import Index, read_block, to_huggingface
from megarl.training.mcore.model_chunks import ModelChunk

_EXPERT = re.compile(r"(?<=\.experts\.experts\.)\d+")

type ShardReader = Callable[[ShardedTensor], Tensor]  # gives its values, perhaps with adapters added


def shards_by_parameter(chunk: ModelChunk) -> dict[int, list[ShardedTensor]]:
    """By a parameter's `id`, views of it that are each a block of one of a checkpoint's whole tensors."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = chunk.sharded_state_dict(metadata={"singleton_local_shards": True, "dp_cp_group": group})
    return {
        id(entry.data): entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
        for name, entry in state.items()
        if "_extra_state" not in name
    }


def shards(chunk: ModelChunk) -> Iterator[ShardedTensor]:
    for of_parameter in shards_by_parameter(chunk).values():
        yield from of_parameter


def read_shard(shard: ShardedTensor) -> Tensor:
    return shard.data.detach()


@torch.no_grad()
def gather_weights(
    chunks: list[ModelChunk], model: Architecture, read: ShardReader
) -> Iterator[tuple[str, Tensor]]:
    """This pipeline stage's weights as Hugging Face tensors, one at a time. All its ranks must iterate."""
    whole = (item for shard in stage_shards(chunks) for item in _gather(shard, read(shard), model))
    yield from to_huggingface(whole, model.weight_mapping)


def stage_shards(chunks: list[ModelChunk]) -> Iterator[ShardedTensor]:
    """All but the last stage's copy of a tied embedding."""
    for chunk in chunks:
        yield from (shard for shard in shards(chunk) if shard.key != EMBEDDING or chunk.pre_process)


def _gather(shard: ShardedTensor, own: Tensor, model: Architecture) -> Iterator[tuple[str, Tensor]]:
    expert, whole = _EXPERT.search(shard.key), own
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
    each = model.experts.count // len(peers)
    for rank, tensor in enumerate(peers):
        yield _EXPERT.sub(str(rank * each + int(expert[0]) % each), shard.key), tensor


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    if group.size() == 1:
        return tensor[None]
    gathered = tensor.new_empty(group.size(), *tensor.shape)
    dist.all_gather(list(gathered), tensor.contiguous(), group)
    return gathered


@torch.no_grad()
def load_weights(chunks: list[ModelChunk], folder: Path, model: Architecture, *, critic: bool) -> None:
    """Reads only this rank's shards. Quantised ones are unpacked on its device."""
    stored = SafetensorsReader(folder, model.quantization)
    model, device = variant_in_files(model, stored), next(chunks[0].parameters()).device

    def read(name: str, block: tuple[Index, ...]) -> Tensor:
        return check_finite(stored.read(name, model.shapes[name], block, device), name, folder)

    for shard in (shard for chunk in chunks for shard in shards(chunk)):
        if not (critic and shard.key.startswith("output_layer.")):
            read_block(model.weight_mapping[shard.key], shard.global_offset, shard.data, read)


@torch.no_grad()
def copy_weights(sources: list[ModelChunk], targets: list[ModelChunk]) -> None:
    """Between chunks that were built alike."""
    for source, target in zip(sources, targets, strict=True):
        for hf_rows, megatron_rows in zip(shards(source), shards(target), strict=True):
            megatron_rows.data.copy_(hf_rows.data)
