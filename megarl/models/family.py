"""The base class of model families. CONTRIBUTING.md explains how to add one."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from megarl.models.architecture import Architecture


class Family(ABC):
    """Describes the models of one `model_type`, such as Llama, to megarl."""

    # The `model_type` to give transformers, if it does not know the one in config.json.
    read_as: ClassVar[str | None] = None
    # Config fields of which only some values are supported, with those values. Any other is refused.
    only: ClassVar[dict[str, tuple[Any, ...]]] = {"attention_dropout": (0,), "hidden_act": ("silu",)}
    # Config fields for a tiny model of this family, which preflight and the tests train. Four ranks must be
    # able to divide it under any kind of parallelism.
    tiny: ClassVar[dict[str, Any]] = {
        "num_hidden_layers": 4,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 16,
    }

    @abstractmethod
    def describe(self, config: Any) -> Architecture:
        """Builds the architecture from a transformers config. Raises ValueError if it is not supported."""

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        """Returns the overrides of config.json with which SGLang computes what transformers does."""
        return {}

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        """Returns a config.json with tiny sizes, but the same features, vocabulary and context length."""
        shrunk = copy.deepcopy(config_json)
        shrunk.pop("quantization_config", None)
        text = shrunk.get("text_config") or shrunk
        text.pop("quantization_config", None)
        text |= self.tiny
        if layer_types := text.get("layer_types"):
            text["layer_types"] = (layer_types * text["num_hidden_layers"])[: text["num_hidden_layers"]]
        return shrunk
