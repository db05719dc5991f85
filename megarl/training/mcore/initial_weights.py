"""Fills this rank's chunks with a model's first weights."""

from pathlib import Path

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.file_checks import as_stored, check_finite
from megarl.models.safetensors_files import StoredTensors
from megarl.models.table import Index, read_block
from megarl.training.mcore.model_chunks import Chunk
from megarl.training.mcore.weights import shards


@torch.no_grad()
def load_weights(chunks: list[Chunk], folder: Path, model: Architecture, *, critic: bool) -> None:
    """Reads only this rank's shards. Quantised ones are unpacked on its device."""
    stored = StoredTensors(folder, model.quantization)
    model, device = as_stored(model, stored), next(chunks[0].parameters()).device

    def read(name: str, block: tuple[Index, ...]) -> Tensor:
        return check_finite(stored.read(name, model.shapes[name], block, device), name, folder)

    for shard in (shard for chunk in chunks for shard in shards(chunk)):
        if not (critic and shard.key.startswith("output_layer.")):
            read_block(model.table[shard.key], shard.global_offset, shard.data, read)


@torch.no_grad()
def copy_weights(sources: list[Chunk], targets: list[Chunk]) -> None:
    """Between chunks that were built alike."""
    for source, target in zip(sources, targets, strict=True):
        for theirs, ours in zip(shards(source), shards(target), strict=True):
            ours.data.copy_(theirs.data)
