"""Reads a model's config.json, applies `model.overrides`, and has the model's family describe it."""

import copy
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.chat.processor import has_processor
from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError, suggest
from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.model_folder import read_config
from megarl.models.quantization import read_quantization
from megarl.models.registry import find_family

# Without these, transformers would fill in the sizes of some other model of the family.
_REQUIRED = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
_SIZE = re.compile(
    r"num_hidden_layers|(hidden|vocab|(moe_)?intermediate)_size|\w*num_\w+_heads|\w*head_dim|\w+_lora_rank"
    r"|max_position_embeddings|num_(local_)?experts(_per_tok)?|n_routed_experts|n_group|topk_group"
)
_BASE_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor", "mrope_")
_DEFAULTS = ModelConfig()


def read_architecture(folder: Path, settings: ModelConfig = _DEFAULTS) -> Architecture:
    model = parse_architecture(read_config(folder), f"model.path: {folder / 'config.json'}", settings)
    return as_in_folder(model, folder, settings)


def as_in_folder(model: Architecture, folder: Path, settings: ModelConfig) -> Architecture:
    """A model whose folder has no image processor takes no images, whatever its config.json says."""
    if has_processor(folder):
        return model
    if settings.train_vision:
        raise InputError(
            f"model.train_vision: {folder} has no preprocessor_config.json, so it takes no images"
        )
    return replace(model, vision=None)


def parse_architecture(
    config_json: dict[str, Any], where: str, settings: ModelConfig = _DEFAULTS
) -> Architecture:
    """`config_json` holds the fields of a config.json, and `where` says in an error whose they are."""
    if settings.overrides:
        where += f", with {settings.section}.overrides"
    try:
        return _parse(config_json, settings)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{where} lacks {error}") from None
    except Exception as error:  # transformers' checks raise exception types of their own
        raise InputError(f"{where}: {' '.join(str(error).split())}") from None


def apply_overrides(config_json: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json with `model.overrides`. Each replaces a field, but `text_config` is merged."""
    result = copy.deepcopy(config_json)
    for name, value in copy.deepcopy(overrides).items():
        if name == "text_config" and isinstance(value, dict):
            value = apply_overrides(config_json.get(name) or {}, value)
        elif name in ("rope_scaling", "rope_parameters"):
            before = result.pop("rope_parameters", None)
            before = result.pop("rope_scaling", None) or before  # they are two names of one field
            if "full_attention" in (before or {}):
                name = "rope_parameters"
            value = _with_rope_scaling(before or {}, value or {})
        result[name] = value
    return result


def _with_rope_scaling(before: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any] | None:
    """Replaces the scaling in RoPE's parameters, and keeps their other fields, such as `rope_theta`."""
    if "full_attention" in before:  # there is a set for each type of layer
        by_type = scaling if scaling.keys() & before.keys() else {"full_attention": scaling}
        return before | {
            kind: _with_rope_scaling(before.get(kind) or {}, parameters)
            for kind, parameters in by_type.items()
        }
    base = {key: value for key, value in before.items() if key.startswith(_BASE_ROPE_FIELDS)}
    return (base | scaling) or None


def shrink(config_json: dict[str, Any], settings: ModelConfig = _DEFAULTS) -> dict[str, Any]:
    """Returns the config.json of a tiny model of the same family, with `model.overrides` applied."""
    parse_architecture(config_json, "model.path: config.json", settings)
    config_json = apply_overrides(config_json, settings.overrides)
    return find_family(config_json["model_type"], settings.family).shrink(config_json)


def transformers_config(config_json: dict[str, Any], family: Family) -> Any:
    """Builds the config with transformers' built-in class, so that a model's remote code is never run."""
    from transformers import AutoConfig

    fields = copy.deepcopy(config_json)
    model_type = fields.pop("model_type")
    return AutoConfig.for_model(family.read_as or model_type, **fields)


def _parse(original: dict[str, Any], settings: ModelConfig) -> Architecture:
    config_json = apply_overrides(original, settings.overrides)
    family = find_family(config_json["model_type"], settings.family, f"{settings.section}.family")
    _check_sizes(config_json)
    for name in config_json.get("architectures") or []:
        if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ValueError(f"the architecture {name} is not a causal language model")
    if settings.overrides:
        key = f"{settings.section}.overrides"
        _check_override_names(settings.overrides, transformers_config(original, family), key)
    config = transformers_config(config_json, family)
    text = config.get_text_config()
    for name, allowed in family.only.items():
        rope_parameters = getattr(text, "rope_parameters", None) or {}
        value = rope_parameters.get(name, getattr(text, name, None))
        if value is not None and value not in allowed:
            raise ValueError(f"{name} = {value!r} is not supported")
    model = replace(family.describe(config), quantization=read_quantization(original))
    if settings.processor is None:
        model = replace(model, vision=None)
    if settings.train_vision and not model.vision:
        reason = "model.processor is null" if settings.processor is None else "its family takes no images"
        raise InputError(f"model.train_vision: the {config.model_type} model has no tower to train: {reason}")
    return model.with_trained_tower() if settings.train_vision else model


def _check_sizes(config_json: dict[str, Any]) -> None:
    if "text_config" not in config_json and (
        missing := [name for name in _REQUIRED if name not in config_json]
    ):
        raise KeyError(", ".join(missing))
    for name, value in (config_json.get("text_config") or config_json).items():
        if _SIZE.fullmatch(name) and value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"{name} must be a positive whole number, not {value!r}")


def _check_override_names(overrides: dict[str, Any], config: Any, where: str) -> None:
    """Refuses an override of an unknown field, which transformers would silently ignore."""
    known = {*config.to_dict(), *config.attribute_map} - {"model_type", "quantization_config"}
    if "rope_parameters" in known:
        known.add("rope_scaling")
    for name, value in overrides.items():
        if name not in known:
            inner = "text_config" in known and hasattr(config.text_config, name)
            hint = f"; set {where}.text_config.{name}" if inner else suggest(name, known)
            raise InputError(f"{where}.{name}: is not a field of the model's config that can change{hint}")
        if name == "text_config":
            _check_override_names(value, config.text_config, f"{where}.text_config")
