"""Model families: which Hugging Face tensors each Megatron tensor is made of.

A mapping's keys are those of Megatron's distributed checkpoints, which are the same under every layer
spec and layout. Loading, weight sync and export all read these tables.
"""

from dataclasses import dataclass, field
from typing import Any

# Several names stand for query, key and value, which Megatron interleaves by key-value head.
type Mapping = dict[str, tuple[str, ...]]

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


def _in_layers(names: dict[str, str]) -> Mapping:
    return {
        f"decoder.layers.{{layer}}.{key}": tuple(f"model.layers.{{layer}}.{name}" for name in hf.split())
        for key, hf in names.items()
    }


_TRUNK: Mapping = {
    EMBEDDING: ("model.embed_tokens.weight",),
    "decoder.final_layernorm.weight": ("model.norm.weight",),
    OUTPUT: ("lm_head.weight",),
} | _in_layers(
    {
        "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
        "self_attention.linear_qkv.weight": (
            "self_attn.q_proj.weight self_attn.k_proj.weight self_attn.v_proj.weight"
        ),
        "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    }
)
_QKV_BIAS = _in_layers(
    {"self_attention.linear_qkv.bias": "self_attn.q_proj.bias self_attn.k_proj.bias self_attn.v_proj.bias"}
)
_QK_NORM = _in_layers(
    {
        "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
        "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    }
)
_MLP = _in_layers(
    {
        "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
        "mlp.linear_fc1.weight_w": "mlp.gate_proj.weight",
        "mlp.linear_fc1.weight_v": "mlp.up_proj.weight",
        "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    }
)
_EXPERTS = _in_layers(
    {
        "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
        "mlp.router.weight": "mlp.gate.weight",
        "mlp.experts.experts.{expert}.linear_fc1.weight_w": "mlp.experts.{expert}.gate_proj.weight",
        "mlp.experts.experts.{expert}.linear_fc1.weight_v": "mlp.experts.{expert}.up_proj.weight",
        "mlp.experts.experts.{expert}.linear_fc2.weight": "mlp.experts.{expert}.down_proj.weight",
    }
)


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False
    # What transformers assumes where config.json is silent.
    defaults: dict[str, Any] = field(default_factory=dict)

    @property
    def mapping(self) -> Mapping:
        return (
            _TRUNK
            | (_QKV_BIAS if self.qkv_bias else {})
            | (_QK_NORM if self.qk_norm else {})
            | (_EXPERTS if self.experts else _MLP)
        )


# By the `model_type` of config.json.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(defaults={"use_sliding_window": True, "sliding_window": 4096}),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True, defaults={"head_dim": 128}),
    "qwen3_moe": Family(qk_norm=True, experts=True),
}
