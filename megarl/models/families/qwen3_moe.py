"""Qwen3's mixture-of-experts models."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.llama import Llama, context_within_window
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.experts import Experts


class Qwen3Moe(Llama):
    # SGLang gives every layer experts, whatever these two say.
    only = Llama.only | {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
    tiny = Llama.tiny | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

    def describe(self, config: Any) -> Architecture:
        experts = Experts(
            count=config.num_experts,
            top_k=config.num_experts_per_tok,
            width=config.moe_intermediate_size,
            normalised=config.norm_topk_prob,
        )
        layer = (Attention(read_core(config), qk_norm=True), experts)
        layers = config.num_hidden_layers
        return Architecture.of(config, [layer] * layers, context=context_within_window(config))

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        # transformers saves `num_experts` under this second name, which would override the tiny size.
        return super().shrink(
            {name: value for name, value in config_json.items() if name != "num_local_experts"}
        )
