"""GLM-4.5, GLM-4.5-Air and GLM-4.6."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.biased_experts import TINY, prediction_layers, read_mlps, read_mtp_layer


class Glm4Moe(Family):
    only = Family.only | {"norm_topk_prob": (True,)}
    tiny = Family.tiny | TINY

    def describe(self, config: Any) -> Architecture:
        attention = Attention(read_core(config), qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm)
        layers = [(attention, mlp) for mlp in read_mlps(config)]
        mtp = read_mtp_layer(config, layers[-1])
        return Architecture.of(config, layers, kept=prediction_layers(config), published_mtp=mtp)
