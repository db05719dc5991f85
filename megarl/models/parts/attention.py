"""Grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.core import Core
from megarl.models.parts.part import Divisor, Part, SpecProvider
from megarl.models.parts.rope import read_rope
from megarl.models.table import Weight, interleaved, renamed


def read_core(config: Any, layer_type: str | None = None) -> Core:
    """Reads core attention from the fields that most transformers configs have."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads = {kv_heads} does not divide num_attention_heads = {heads}")
    return Core(heads, kv_heads, size, size, read_rope(config, size, layer_type), scale=size**-0.5)


def read_window(config: Any, layer_type: str) -> int | None:
    """Returns the sliding window for an entry of `layer_types`, or None for full attention."""
    if layer_type == "full_attention":
        return None
    if layer_type != "sliding_attention":
        raise ValueError(f"{layer_type!r} in layer_types is not supported")
    if not config.sliding_window or config.sliding_window < 1:
        raise ValueError(f"sliding_window must be a positive whole number, not {config.sliding_window!r}")
    return config.sliding_window


@dataclass(frozen=True)
class AttentionPart(Part):
    """The base class of attention parts, with the costs and layout rules that follow from `core` alone."""

    core: Core

    def divisors(self) -> Iterator[Divisor]:
        yield Divisor("tp", self.core.heads, "attention heads of the model")
        yield Divisor("tp", self.core.kv_heads, "key-value heads of the model")

    def mixing_products(self, queries: int, keys: int) -> int:
        return self.core.products(queries, keys)

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        # Kept: queries before and after RoPE, outputs, this rank's keys and values, and those gathered from
        # all context-parallel ranks.
        queries = self.core.heads * (2 * self.core.key_size + self.core.value_size)
        return queries + self._kv_size * (1 + trainer.cp)

    def recomputed(self, trainer: TrainerConfig) -> float:
        return self._kv_size * trainer.cp

    def workspace(self, trainer: TrainerConfig) -> float:
        """Counts one kernel call's gathered keys and values. A call has at most a micro-batch of them."""
        if not trainer.share_prompts and trainer.cp == 1:
            return 0
        # With grouped-query attention, the kernels first compute key and value gradients for each query head.
        group_size = self.core.heads // self.core.kv_heads
        copies = 2 + (group_size if group_size > 1 else 0)
        return copies * self._kv_size * trainer.cp

    @property
    def _kv_size(self) -> int:
        return self.core.kv_heads * (self.core.key_size + self.core.value_size)


@dataclass(frozen=True)
class Attention(AttentionPart):
    """Grouped-query attention with a fused QKV projection, as in Llama."""

    qkv_bias: bool = False
    qk_norm: bool = False

    def weights(self, hidden: int) -> Iterator[Weight]:
        core = self.core
        yield renamed("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight", hidden)
        yield self.qkv("weight", hidden)
        if self.qkv_bias:
            yield self.qkv("bias")
        shape = (hidden, core.heads * core.value_size)
        yield renamed("self_attention.linear_proj.weight", "self_attn.o_proj.weight", *shape, split=True)
        if self.qk_norm:
            yield renamed("self_attention.q_layernorm.weight", "self_attn.q_norm.weight", core.key_size)
            yield renamed("self_attention.k_layernorm.weight", "self_attn.k_norm.weight", core.key_size)

    def qkv(self, kind: str, *columns: int) -> Weight:
        """Maps the fused QKV "weight" or "bias". Megatron stores each KV head next to its query heads."""
        core = self.core
        rows = {
            f"self_attn.q_proj.{kind}": core.heads // core.kv_heads * core.key_size,
            f"self_attn.k_proj.{kind}": core.key_size,
            f"self_attn.v_proj.{kind}": core.value_size,
        }
        return interleaved(f"self_attention.linear_qkv.{kind}", rows, core.kv_heads, *columns)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        attention = layer.self_attention.submodules
        attention.core_attention = provider.core_attention(self.core)
        if self.qk_norm:
            attention.q_layernorm = attention.k_layernorm = provider.norm

    def settings(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.core.heads,
            "num_query_groups": self.core.kv_heads,
            "kv_channels": self.core.key_size,
            "add_qkv_bias": self.qkv_bias,
            "qk_layernorm": self.qk_norm,
        }

    def cached(self, tp: int) -> int:
        return max(1, self.core.kv_heads // tp) * (self.core.key_size + self.core.value_size)
