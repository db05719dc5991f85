"""Writes an actor's checkpoint as a Hugging Face folder, holding one output shard at a time."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from megarl.training.architecture import read_architecture
from megarl.training.huggingface import to_huggingface


def export_weights(checkpoint: Path, out: Path, shard_bytes: int) -> None:
    """Adds the weights to `out`, which already holds the model's config."""
    model = read_architecture(out)
    tensors = model.tensors()
    stored: dict[str, Any] = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    sizes = {key: stored[key].size.numel() * stored[key].properties.dtype.itemsize for key in tensors}
    shards = list(_shards(sizes, shard_bytes))
    files, total = dict[str, str](), 0
    for number, keys in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        loaded = {key: torch.empty(stored[key].size, dtype=stored[key].properties.dtype) for key in keys}
        with warnings.catch_warnings(action="ignore"):  # it warns that there is no process group
            dcp.load(loaded, checkpoint_id=checkpoint, no_dist=True)
        shard: dict[str, torch.Tensor] = {}
        for key in keys:
            parts = to_huggingface(key, tensors[key], loaded.pop(key), model)
            shard |= {name: part.clone() if len(parts) > 1 else part for name, part in parts.items()}
        save_file(shard, out / name, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, name)
        total += sum(tensor.nbytes for tensor in shard.values())
        del shard, parts
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    config = json.loads((out / "config.json").read_bytes())
    config.pop("torch_dtype", None)
    config["dtype"] = str(stored[next(iter(tensors))].properties.dtype).removeprefix("torch.")
    (out / "config.json").write_text(json.dumps(config, indent=2))


def _shards(sizes: dict[str, int], limit: int) -> Iterator[list[str]]:
    keys, filled = list[str](), 0
    for key, size in sizes.items():
        if keys and filled + size > limit:
            yield keys
            keys, filled = [], 0
        keys.append(key)
        filled += size
    yield keys
