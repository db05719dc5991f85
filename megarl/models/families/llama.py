"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.mlp import Mlp


class Llama(Family):
    only = Family.only | {
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "partial_rotary_factor": (1,),
        "rope_interleaved": (False,),
    }

    def describe(self, config: Any) -> Architecture:
        layer = (Attention(read_core(config)), Mlp(config.intermediate_size))
        return Architecture.of(config, [layer] * config.num_hidden_layers)


def context_within_window(config: Any) -> tuple[int, str]:
    """Limits the context length to the sliding window, for models whose window SGLang ignores.

    Up to that length, windowed attention equals full attention, so the engine and the trainer agree.
    """
    if config.sliding_window and config.sliding_window < config.max_position_embeddings:
        return config.sliding_window, "sliding_window"
    return config.max_position_embeddings, "max_position_embeddings"
