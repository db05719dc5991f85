"""The keys of `model`."""

from typing import Any, Literal

from megarl.config.schema.fields import PathOrName, Plugin, Section


class ModelConfig(Section):
    path: PathOrName | None = None
    """A Hugging Face folder or hub name."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Of weights and activations, in trainers and engines. Master weights and gradients are float32."""
    dimensions: dict[str, dict[str, Any]] = {}
    """By hub name, the fields of a model's `config.json`, so that `megarl plan` needs no hub."""
    overrides: dict[str, Any] = {}
    """Fields that replace those of `config.json` in trainers, engines and exports, such as `rope_scaling`."""
    family: Plugin | None = None
    """Your own model family, as `module:name` or `file.py:name`. If unset, `model_type` decides."""
