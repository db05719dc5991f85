"""Finds a Hugging Face model's files, and converts between its tensors and Megatron's."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megarl.errors import InputError
from megarl.training.architecture import Architecture
from megarl.training.families import EMBEDDING, OUTPUT

# Config, tokenizer and generation config.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


def model_folder(path: str, *, weights: bool, progress_bar: type | None = None) -> Path:
    """The local folder of a model, fetched first if `path` is a hub name."""
    if Path(path).is_dir():
        return Path(path)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    wanted = [*SMALL_FILES, *_WEIGHT_FILES] if weights else list(SMALL_FILES)
    try:
        with disable_progress_bars():
            return Path(snapshot_download(path, allow_patterns=wanted, tqdm_class=progress_bar))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"model.path: {path} is no folder, and the hub cannot give it: {cause}") from None


def locate_weights(folder: Path, model: Architecture) -> dict[str, Path]:
    """The file of each tensor. A tensor that is missing, or that the family does not know, is refused."""
    files: dict[str, Path] = {}
    for path in sorted(folder.glob(_WEIGHT_FILES[0])):
        try:
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        except SafetensorError as error:
            raise InputError(f"model.path: {path} is damaged: {error}") from None
    if not files:
        raise InputError(f"model.path: {folder} has no {_WEIGHT_FILES[0]}")
    needed = {name for names in model.tensors().values() for name in names}
    for name in sorted(needed - files.keys()):
        raise InputError(f"model.path: {folder} lacks the tensor {name}")
    for name in sorted(files.keys() - needed):
        if not name.endswith(("lm_head.weight", "rotary_emb.inv_freq")):  # both follow from the rest
            raise InputError(f"model.path: {folder} has the tensor {name}, which megarl does not support")
    return files


def read_part(
    files: Sequence[tuple[Path, str]], model: Architecture, offset: Sequence[int], shape: Sequence[int]
) -> Tensor:
    """A block of the Megatron tensor that these tensors make up, reading no more than that block.

    It is shorter than `shape` where the block reaches into the vocabulary's padding.
    """
    block = [slice(start, start + size) for start, size in zip(offset, shape, strict=True)]
    if len(files) == 1:
        return _read(*files[0], block)
    widths = _qkv_widths(model)
    first, count = offset[0] // sum(widths), shape[0] // sum(widths)
    parts = [
        _read(*file, [slice(first * width, (first + count) * width), *block[1:]]).unflatten(0, (count, width))
        for file, width in zip(files, widths, strict=True)
    ]
    return torch.cat(parts, dim=1).flatten(0, 1)


def to_huggingface(key: str, names: Sequence[str], tensor: Tensor, model: Architecture) -> dict[str, Tensor]:
    """A whole Megatron tensor as the named Hugging Face tensors."""
    if len(names) == 1:
        return {names[0]: tensor[: model.vocab] if key in (EMBEDDING, OUTPUT) else tensor}
    parts = tensor.unflatten(0, (model.kv_heads, -1)).split(_qkv_widths(model), dim=1)
    return {name: part.flatten(0, 1) for name, part in zip(names, parts, strict=True)}


def _qkv_widths(model: Architecture) -> list[int]:
    """The query, key and value rows that belong to one key-value head."""
    return [model.heads // model.kv_heads * model.head_dim, model.head_dim, model.head_dim]


def _read(path: Path, name: str, block: list[slice]) -> Tensor:
    with safe_open(path, "pt") as file:
        stored = file.get_slice(name)
        rows, *rest = stored.get_shape()
        if block[0].start >= rows:
            return torch.empty(0, *rest)
        return stored[(slice(block[0].start, min(block[0].stop, rows)), *block[1:])]
