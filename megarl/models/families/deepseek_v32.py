"""DeepSeek-V3.2: the layers of DeepSeek-V3, with DeepSeek Sparse Attention (DSA)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import DeepseekV3, LatentAttention, as_deepseek_v3
from megarl.models.parts.part import Divisor, SpecProvider
from megarl.models.parts.rope import Rope
from megarl.models.table import Weight, renamed

_INDEX_FIELDS = ("index_topk", "index_n_heads", "index_head_dim")
_INDEX_HEAD_SIZE = 128  # SGLang has no other


@dataclass(frozen=True)
class Indexer:
    """Scores each token's earlier tokens, to select its top k. Selecting has no gradient, so it is frozen."""

    heads: int
    size: int  # of a head
    rope: Rope
    is_shared: bool  # whether the next layer attends to the same tokens

    def weights(self, hidden: int, query_rank: int) -> Iterator[Weight]:
        for key, hf_name, shape in (
            ("query_weight", "wq_b.weight", (self.heads * self.size, query_rank)),
            ("key_weight", "wk.weight", (self.size, hidden)),
            ("key_norm_weight", "k_norm.weight", (self.size,)),
            ("key_norm_bias", "k_norm.bias", (self.size,)),
            ("head_weight", "weights_proj.weight", (self.heads, hidden)),
        ):
            weight = renamed(f"self_attention.indexer.{key}", f"self_attn.indexer.{hf_name}", *shape)
            yield replace(weight, frozen=True)


@dataclass(frozen=True)
class SparseAttention(LatentAttention):
    """Latent attention in which each token attends to only `core.top_k` tokens."""

    query_rank: int
    indexer: Indexer | None  # without one, the layer takes the selection of the layer before

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from super().weights(hidden)
        if self.indexer:
            yield from self.indexer.weights(hidden, self.query_rank)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.sparse_attention import SparseSelfAttention

        super().build(layer, provider)
        layer.self_attention.module = SparseSelfAttention
        layer.self_attention.params["indexer"] = self.indexer

    def divisors(self) -> Iterator[Divisor]:
        yield from super().divisors()
        yield Divisor("tp", self.kv_rank, "dimensions of the model's key-value latent")

    def why_not_first(self) -> str | None:
        return None if self.indexer else "it attends to the tokens that the layer before it selects"

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        latents = 2 * (self.query_rank + self.kv_rank)  # before their norms, and after
        # Kept: queries and outputs, before they are exchanged among tensor-parallel ranks and after.
        heads = self.core.heads * (2 * self.core.key_size + self.core.value_size)
        return latents + heads + self._selection + self.recomputed(trainer)

    def recomputed(self, trainer: TrainerConfig) -> float:
        # Queries and outputs in the latents' space, and on each rank the latents of all ranks.
        width = self.kv_rank + self.rope_size
        return self.core.heads * (width + self.kv_rank) + width * trainer.tp * trainer.cp

    def passed_on(self) -> float:
        return self._selection if self.indexer and self.indexer.is_shared else 0

    def cached(self, tp: int) -> int:
        # The indexer's key is in FP8, with a scale in float32.
        return super().cached(tp) + ((self.indexer.size + 4) // 2 if self.indexer else 0)

    @property
    def _selection(self) -> int:
        """Counts each of a token's 32-bit indices as two elements."""
        return 2 * (self.core.top_k or 0)


class DeepseekV32(DeepseekV3):
    read_as = None
    interleaved_indexer: ClassVar[bool] = False  # the kind of the indexer's RoPE
    # SGLang reads these fields, and transformers does not.
    only = DeepseekV3.only | {
        "rope_interleave": (True,),
        "indexer_rope_interleave": (False,),
        "index_head_dim": (_INDEX_HEAD_SIZE,),
        "index_k_norm_type": ("layer",),
        "index_kpool": (1,),
        "index_init_tokens": (0,),
        "index_local_tokens": (0,),
    }
    # With few heads, many tokens would tie at a score of zero.
    tiny = DeepseekV3.tiny | {"index_topk": 16, "index_n_heads": 32}

    def describe(self, config: Any) -> Architecture:
        if type(config.index_topk) is not int or min(config.index_topk, config.index_n_heads) < 1:
            raise ValueError("index_topk and index_n_heads must be positive whole numbers")
        as_v3 = as_deepseek_v3(config)
        as_v3.rope_interleave = True
        dense = super().describe(as_v3)
        if not dense.experts:  # only experts require sequence parallelism, which this attention needs too
            raise ValueError("first_k_dense_replace must be less than num_hidden_layers")
        latent = dense.layers[0][0]
        assert isinstance(latent, LatentAttention)
        core = replace(latent.core, top_k=config.index_topk)
        rope = replace(core.rope, start=0, interleaved=self.interleaved_indexer)
        types = self.indexer_types(config)
        ranks = (config.q_lora_rank, config.kv_lora_rank)
        layers = []
        for (_, mlp), own, following in zip(dense.layers, types, [*types[1:], "full"], strict=True):
            indexer = Indexer(config.index_n_heads, config.index_head_dim, rope, following == "shared")
            layers.append((SparseAttention(core, *ranks, indexer if own == "full" else None), mlp))
        mtp = dense.published_mtp
        if mtp:  # it always has an indexer of its own
            attention = SparseAttention(core, *ranks, replace(indexer, is_shared=False))
            reason = "is not supported with sparse attention"
            mtp = replace(mtp, parts=(attention, mtp.parts[-1]), why_no_drafts=reason)
        return Architecture.of(config, layers, kept=dense.kept, published_mtp=mtp)

    def indexer_types(self, config: Any) -> list[str]:
        """Says for each layer whether it has an indexer ("full") or not ("shared")."""
        return ["full"] * config.num_hidden_layers

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        # SGLang has no defaults for DeepSeek-V3.2's indexer, and without `index_topk` attends to all tokens.
        return {name: getattr(config, name) for name in _INDEX_FIELDS} | {
            "indexer_types": self.indexer_types(config),
            "indexer_rope_interleave": self.interleaved_indexer,
        }

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        # These have an entry for each layer, and transformers derives them again.
        for name in ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern"):
            shrunk.pop(name, None)
        return shrunk
