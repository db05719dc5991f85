"""DeepSeek-V3 and R1, Kimi K2, and Moonlight."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.parts.attention import AttentionPart
from megarl.models.parts.biased_experts import TINY, prediction_layers, read_mlps, read_mtp_layer
from megarl.models.parts.core import Core
from megarl.models.parts.part import SpecProvider
from megarl.models.parts.rope import read_rope
from megarl.models.table import Weight, renamed


@dataclass(frozen=True)
class LatentAttention(AttentionPart):
    """Multi-head latent attention (MLA).

    Keys and values, and optionally queries, are projected up from low-rank latents. Only the end of a key
    gets RoPE, and all heads share that end.
    """

    query_rank: int | None
    kv_rank: int

    @property
    def rope_size(self) -> int:
        return self.core.key_size - self.core.rope.start

    def weights(self, hidden: int) -> Iterator[Weight]:
        def weight(key: str, hf_name: str, *shape: int, split: bool = False) -> Weight:
            return renamed(f"self_attention.{key}.weight", f"self_attn.{hf_name}.weight", *shape, split=split)

        core = self.core
        queries = core.heads * self.core.key_size
        yield renamed("input_layernorm.weight", "input_layernorm.weight", hidden)
        if self.query_rank:
            yield weight("q_latent_norm", "q_a_layernorm", self.query_rank)
            yield weight("linear_q_up_proj", "q_b_proj", queries, self.query_rank, split=True)
            yield weight("linear_q_down_proj", "q_a_proj", self.query_rank, hidden)
        else:
            yield weight("linear_q_proj", "q_proj", queries, hidden, split=True)
        yield weight("linear_kv_down_proj", "kv_a_proj_with_mqa", self.kv_rank + self.rope_size, hidden)
        yield weight("kv_latent_norm", "kv_a_layernorm", self.kv_rank)
        keys_and_values = core.heads * (core.rope.start + core.value_size)
        yield weight("linear_kv_up_proj", "kv_b_proj", keys_and_values, self.kv_rank, split=True)
        yield weight("linear_proj", "o_proj", hidden, core.heads * core.value_size, split=True)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.latent_attention import use_latent_attention

        use_latent_attention(layer, provider, self.core, self.query_rank, self.kv_rank)

    def settings(self) -> dict[str, Any]:
        heads = self.core.heads
        return {"num_attention_heads": heads, "num_query_groups": heads, "kv_channels": self.core.value_size}

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        latents = 2 * ((self.query_rank or 0) + self.kv_rank)  # before their norms, and after
        core = self.core
        # Kept: queries, outputs, and all context-parallel ranks' keys and values, each padded to the key size
        # for FlashAttention; and the outputs again without that padding.
        return core.heads * (core.key_size * (2 + 2 * trainer.cp) + core.value_size) + latents

    def recomputed(self, trainer: TrainerConfig) -> float:
        # What is still kept: queries and keys before RoPE, the projection that holds the values, and the
        # outputs.
        core = self.core
        return core.heads * (2 * core.key_size * trainer.cp - core.rope.start - core.value_size)

    def cached(self, tp: int) -> int:
        return self.kv_rank + self.rope_size


class DeepseekV3(Family):
    read_as: ClassVar[str | None] = "deepseek_v3"
    only = Family.only | {
        "attention_bias": (False,),
        "moe_layer_freq": (1,),
        "norm_topk_prob": (True,),
        "partial_rotary_factor": (1,),
        "rope_type": ("default", "yarn"),  # SGLang treats any other type as YaRN in this family
        "truncate": (True,),  # SGLang ignores this YaRN option
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }
    tiny = Family.tiny | TINY
    tiny |= {"num_key_value_heads": 8, "kv_lora_rank": 32, "v_head_dim": 16}
    tiny |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "qk_head_dim": 32}

    def describe(self, config: Any) -> Architecture:
        heads = config.num_attention_heads
        nope_size, rope_size = config.qk_nope_head_dim, config.qk_rope_head_dim
        if config.head_dim != rope_size:  # transformers takes RoPE's size from head_dim
            raise ValueError(f"head_dim = {config.head_dim} differs from qk_rope_head_dim = {rope_size}")
        rope = replace(
            read_rope(config, rope_size), start=nope_size, interleaved=bool(config.rope_interleave)
        )
        scale = (nope_size + rope_size) ** -0.5 * _yarn_softmax_scale(config.rope_parameters)
        core = Core(heads, heads, nope_size + rope_size, config.v_head_dim, rope, scale)
        attention = LatentAttention(core, config.q_lora_rank, config.kv_lora_rank)
        layers = [(attention, mlp) for mlp in read_mlps(config)]
        mtp = read_mtp_layer(config, layers[-1])
        return Architecture.of(config, layers, kept=prediction_layers(config), published_mtp=mtp)

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        has_query_rank = config_json.get("q_lora_rank", True) is not None
        return super().shrink(config_json) | {"q_lora_rank": 32 if has_query_rank else None}


def as_deepseek_v3(config: Any) -> Any:
    """Returns a copy of a later family's config, with the fields that `DeepseekV3.describe` reads.

    For those families, transformers reads only `mlp_layer_types`, and SGLang only `first_k_dense_replace`.
    """
    layer_types = config.mlp_layer_types
    dense = getattr(config, "first_k_dense_replace", layer_types.count("dense"))
    if layer_types != ["dense"] * dense + ["sparse"] * (config.num_hidden_layers - dense):
        raise ValueError(
            f"mlp_layer_types must begin with first_k_dense_replace = {dense} dense layers, and no others"
        )
    as_v3 = copy.copy(config)
    as_v3.first_k_dense_replace = dense
    as_v3.num_mtp_layers = getattr(config, "num_nextn_predict_layers", 0)
    return as_v3


def _yarn_softmax_scale(rope: dict[str, Any]) -> float:
    """With `mscale_all_dim`, YaRN scales the whole attention scores, not only their RoPE part."""
    if rope["rope_type"] != "yarn" or rope["factor"] <= 1:
        return 1.0
    return (1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2
