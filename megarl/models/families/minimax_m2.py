"""MiniMax-M2, M2.1 and M2.5."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.biased_experts import BiasedExperts
from megarl.models.parts.part import SpecProvider
from megarl.models.table import RowMapping, Weight, renamed

# transformers always computes this, while SGLang asks the config, and has other defaults.
_FIXED_FIELDS = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "scoring_func": "sigmoid",
}


@dataclass(frozen=True)
class AcrossHeadsNormAttention(Attention):
    """Normalises all of a token's query heads as one vector, and likewise its key heads."""

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from super().weights(hidden)
        for letter, heads in (("q", self.core.heads), ("k", self.core.kv_heads)):
            key = f"self_attention.{letter}_layernorm.weight"
            yield renamed(key, f"self_attn.{letter}_norm.weight", heads * self.core.key_size)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.across_heads_norm import AcrossHeadsNorm

        super().build(layer, provider)
        attention = layer.self_attention.submodules
        attention.q_layernorm = functools.partial(AcrossHeadsNorm, heads=self.core.heads)
        attention.k_layernorm = functools.partial(AcrossHeadsNorm, heads=self.core.kv_heads)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"qk_layernorm": True}

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        # The norms keep their inputs, and the normalised heads before the weight is applied.
        normalised = (self.core.heads + self.core.kv_heads) * self.core.key_size
        return super().activations(hidden, trainer) + 2 * normalised


@dataclass(frozen=True)
class MiniMaxExperts(BiasedExperts):
    """The published files name the experts as Mixtral's do. Stacked, they have transformers' own names."""

    def router_weights(self, hidden: int) -> Iterator[Weight]:
        module = "mlp" if self.stacked else "block_sparse_moe"
        matrix, bias = super().router_weights(hidden)
        yield _stored_as(matrix, f"{module}.gate.weight")
        yield _stored_as(bias, f"{module}.e_score_correction_bias")

    def expert_weights(self, hidden: int, expert: int) -> Iterator[Weight]:
        for weight, name in zip(super().expert_weights(hidden, expert), ("w1", "w3", "w2"), strict=True):
            published_name = f"block_sparse_moe.experts.{expert}.{name}.weight"
            yield weight if self.stacked else _stored_as(weight, published_name)


def _stored_as(weight: Weight, hf_name: str) -> Weight:
    return replace(weight, mappings=(RowMapping(hf_name, weight.shape),))


class MiniMaxM2(Family):
    only = Family.only | {name: (value,) for name, value in _FIXED_FIELDS.items()}
    only |= {"router_jitter_noise": (0,), "shared_intermediate_size": (0,)}
    tiny = Family.tiny | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}

    def describe(self, config: Any) -> Architecture:
        experts = MiniMaxExperts(
            count=config.num_local_experts, top_k=config.num_experts_per_tok, width=config.intermediate_size
        )
        layer = (AcrossHeadsNormAttention(read_core(config)), experts)
        model = Architecture.of(config, [layer] * config.num_hidden_layers)
        return replace(model, variants=(model.with_stacked_experts(),))

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        return _FIXED_FIELDS | {"rotary_dim": 2 * len(read_core(config).rope.frequencies)}

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        if "rotary_dim" in shrunk:
            shrunk["rotary_dim"] = (
                shrunk["head_dim"] // 2
            )  # the same part of a head as in the published models
        return shrunk
