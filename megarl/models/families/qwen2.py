"""Qwen2 and Qwen2.5."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.llama import Llama, context_within_window
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.mlp import Mlp


class Qwen2(Llama):
    tiny = Llama.tiny | {"head_dim": 8}  # SGLang assumes that this is hidden size / heads

    def describe(self, config: Any) -> Architecture:
        layer = (Attention(read_core(config), qkv_bias=True), Mlp(config.intermediate_size))
        layers = config.num_hidden_layers
        return Architecture.of(config, [layer] * layers, context=context_within_window(config))
