"""Builds a tiny random model of the same family as the user's, with the user's tokenizer."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import Config
from megarl.config.schema.data import DataConfig
from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError
from megarl.models.architecture import EMBEDDING, Architecture
from megarl.models.hf_config import read_architecture, read_config, shrink, transformers_config
from megarl.models.model_folder import SMALL_FILES
from megarl.models.registry import find_family
from megarl.models.role_architecture import mtp_key, role_architecture

_MEAN_TURN_TOKENS = 8
_NORM_WEIGHT = 0.5  # some families add 1 to a norm's weight
_SCALE = 0.1  # the scale of embeddings, norms, biases and each layer's output


def save_tiny_model(config: Config, config_json: dict[str, Any], files: Path, folder: Path) -> Architecture:
    """Writes to `folder`. `config_json` is the real model's, and the folder `files` has the tokenizer."""
    eos = ChatTokenizer(files, DataConfig(chat_template=False)).eos
    if eos is None:
        raise InputError(f"model.path: the tokenizer in {files} has no EOS token")
    folder.mkdir(parents=True)
    for file in (file for pattern in SMALL_FILES for file in files.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
    tiny = {"eos_token_id": eos} | shrink(config_json, config.model)
    tiny.pop("auto_map", None)  # the model's remote code is not copied, and never runs
    if "num_nextn_predict_layers" in tiny and mtp_key(config):
        tiny["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(tiny))
    settings = tiny_settings(config.model)
    model = read_architecture(folder, settings)

    random = torch.Generator().manual_seed(0)
    shapes = role_architecture(config, "actor", model).shapes | (model.vision.shapes if model.vision else {})
    weights = {name: _random_tensor(name, shape, random) for name, shape in shapes.items()}
    embedding = model.weight_mapping[EMBEDDING].mappings[0].hf_name
    # All embeddings share a vector, so all hidden states have a direction along which to favour EOS.
    shared = 5 * torch.randn(model.hidden, generator=random)
    weights[embedding] = _SCALE * (torch.randn(model.shapes[embedding], generator=random) + shared)
    _save(folder, tiny, weights)

    reference = load_reference(folder, settings)
    tokens = torch.randint(model.vocab, (4, 32), generator=random)
    with torch.no_grad():
        hidden = reference(tokens, output_hidden_states=True, logits_to_keep=1).hidden_states[-1].mean((0, 1))
    _favour_eos(weights[embedding if model.tied else model.head], eos, hidden, config.rollout.temperature)
    _save(folder, tiny | {"architectures": [type(reference).__name__]}, weights)
    return model


def tiny_settings(real: ModelConfig) -> ModelConfig:
    """Leaves out `overrides`, which the tiny model's config.json already has."""
    return ModelConfig(family=real.family, train_vision=real.train_vision, processor=real.processor)


def load_reference(folder: Path, settings: ModelConfig) -> Any:
    """Loads the model with transformers, as the reference for the trainer's log-probs."""
    import transformers

    transformers.logging.set_verbosity_error()  # it would list the weights of an unused tower as missing
    transformers.logging.disable_progress_bar()
    config_json = read_config(folder)
    config = transformers_config(config_json, find_family(config_json["model_type"], settings.family))
    is_text = "text_config" not in config_json
    loader = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    return loader.from_pretrained(folder, config=config, dtype=torch.float32).eval()


def _random_tensor(name: str, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=random)
    if len(shape) > 1:
        # A layer's output must stay small beside the vector that all embeddings share.
        is_output = any(part in name for part in (".o_proj", ".out_proj", ".down_proj", ".w2"))
        inputs = shape[-1] if len(shape) <= 3 else math.prod(shape[1:])  # the latter for a tower's patches
        return (_SCALE if is_output else 1) * noise / math.sqrt(inputs)
    if name.endswith(("scale", "scalar")):  # Gemma 4's factors
        return _SCALE * noise + 1
    return _SCALE * noise + (_NORM_WEIGHT if "norm" in name else 0)


def _favour_eos(head: Tensor, eos: int, hidden: Tensor, temperature: float) -> None:
    """Makes EOS likely, since a random model would never end a turn and every response would be truncated."""
    wanted = temperature * ((head @ hidden / temperature).logsumexp(0) - math.log(_MEAN_TURN_TOKENS - 1))
    head[eos] += (wanted - head[eos] @ hidden) * hidden / hidden.square().sum()


def _save(folder: Path, config_json: dict[str, Any], weights: dict[str, Tensor]) -> None:
    (folder / "config.json").write_text(json.dumps(config_json, indent=2))
    (folder / "model.safetensors").unlink(missing_ok=True)  # a loaded model may have it mapped
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
