"""SGLang's own Gemma 4 without its towers, changed so that a weight sync reaches all of it."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.models import gemma4_causal
from torch import Tensor

# For each bucket of a sync, it would warn of all the tensors that are in other buckets.
gemma4_causal.logger.setLevel(logging.ERROR)


class Gemma4ForConditionalGeneration(gemma4_causal.Gemma4ForCausalLM):
    """SGLang finds this class by its name, which is the one in config.json."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        super().__init__(config.text_config, quant_config, prefix)
        for layer in self.model.layers:
            # A delta reaches only parameters that are loaded by `copy_`. This is a buffer, loaded by `fill_`.
            scalar: Any = torch.nn.Parameter(layer.layer_scalar, requires_grad=False)
            scalar.weight_loader = lambda parameter, values: parameter.data.copy_(values)
            layer.layer_scalar = scalar
            if layer.router:
                layer.router.norm.with_scale = (
                    True  # or only GPUs would apply the scale that is fused into it
                )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded = super().load_weights(weights)
        for layer in self.model.layers:
            if layer.router:
                layer.router.fuse_scale()  # by itself, a router goes on using the scale of its first pass
        return loaded


EntryClass = Gemma4ForConditionalGeneration
