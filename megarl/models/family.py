"""What a model family must say."""

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from megarl.models.architecture import Architecture


class Family(ABC):
    # The `model_type` by which transformers reads the config, if it does not know the folder's own.
    read_as: ClassVar[str | None] = None
    # Fields of the config that the family does not follow, each with the values that it may have.
    only: ClassVar[dict[str, tuple[Any, ...]]] = {"attention_dropout": (0,), "hidden_act": ("silu",)}
    # The sizes of a tiny model of this kind, which four ranks can divide in every way.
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
        """From transformers' config. A ValueError says what is not supported."""

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        """A config.json with the same features, vocabulary and context, and tiny sizes."""
        shrunk = copy.deepcopy(config_json)
        shrunk.pop("quantization_config", None)
        text = shrunk.get("text_config") or shrunk
        text |= self.tiny
        if kinds := text.get("layer_types"):
            text["layer_types"] = (kinds * text["num_hidden_layers"])[: text["num_hidden_layers"]]
        return shrunk
