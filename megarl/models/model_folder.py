"""Finds a model's files, on this machine or on the hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megarl.errors import InputError

# Config, tokenizer, generation config, and what a vision tower needs to load.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tiktoken.model",
    "chat_template.*",
    "*processor_config.json",
)
INDEX = "model.safetensors.index.json"
WEIGHTS = "model*.safetensors"


def model_folder(path: str, *, weights: bool, progress_bar: type | None = None) -> Path:
    """Returns a model's local folder, downloading it first if `path` is a name on the hub."""
    return fetch(path, [*SMALL_FILES, INDEX, WEIGHTS] if weights else SMALL_FILES, progress_bar)


def fetch(path: str, patterns: Sequence[str], progress_bar: type | None = None) -> Path:
    """Returns a local folder that has at least those of the model's files that match the patterns."""
    if Path(path).is_dir():
        return Path(path)
    from huggingface_hub.utils import disable_progress_bars

    from megarl.models.hub import download

    try:
        with disable_progress_bars():
            return download(path, patterns, progress_bar)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"model.path: {path} is not a folder, and its download from the hub failed: {cause}"
        ) from None


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config_json = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: {path}: {error}") from None
    if not isinstance(config_json, dict):
        raise InputError(f"model.path: {path} does not hold a JSON object")
    return config_json
