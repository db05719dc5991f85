"""The language model of Gemma 4 31B and 26B-A4B."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture, Layer
from megarl.models.families.gemma3 import GeluMlp, PostNorms
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_window
from megarl.models.parts.core import Core
from megarl.models.parts.experts import Experts
from megarl.models.parts.mlp import gated_weights
from megarl.models.parts.part import Part, SpecProvider
from megarl.models.parts.rope import Rope, read_rope
from megarl.models.table import Weight, interleaved, renamed

_TOWERS = ("model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio.")
_TINY_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
_TINY_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 4, "position_embedding_size": 64}
_TINY_EXPERTS = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
_TANH_GELU = functools.partial(torch.nn.functional.gelu, approximate="tanh")


@dataclass(frozen=True)
class NormedValuesAttention(Attention):
    """Attention that normalises its values too, and whose sizes may differ from layer to layer."""

    qk_norm: bool = True
    keys_as_values: bool = False  # whether the keys' projection gives the values too

    def qkv(self, kind: str, *columns: int) -> Weight:
        if not self.keys_as_values:
            return super().qkv(kind, *columns)
        core = self.core
        rows = {
            f"self_attn.q_proj.{kind}": core.heads // core.kv_heads * core.key_size,
            f"self_attn.k_proj.{kind}": core.key_size,
        }
        return interleaved(f"self_attention.linear_qkv.{kind}", rows, core.kv_heads, *columns)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.gemma4 import NormedValuesSelfAttention

        super().build(layer, provider)
        layer.self_attention.module = NormedValuesSelfAttention
        layer.self_attention.params = {"core": self.core, "keys_as_values": self.keys_as_values}

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        # SDPA keeps a copy of the keys and values for each query head.
        copies = 0 if self.core.fits_flash_attention else 2 * self.core.heads * self.core.key_size
        return super().activations(hidden, trainer) + self._kv_size + copies


@dataclass(frozen=True)
class ExpertsBesideMlp(Experts):
    """Experts beside a dense MLP, which is Megatron's shared expert. Each has a norm before and after it.

    The router has learned scales: one for each of its inputs, and one for each expert's output.
    """

    def weights(self, hidden: int) -> Iterator[Weight]:
        for key, name in (
            ("shared_norm", "pre_feedforward_layernorm"),
            ("shared_post_norm", "post_feedforward_layernorm_1"),
            ("routed_norm", "pre_feedforward_layernorm_2"),
            ("routed_post_norm", "post_feedforward_layernorm_2"),
        ):
            yield renamed(f"mlp.{key}.weight", f"{name}.weight", hidden)
        yield from self.router_weights(hidden)
        for expert in range(self.count):
            yield from self.expert_weights(hidden, expert)
        yield from gated_weights("mlp.shared_experts", "mlp", hidden, self.shared_width)

    def router_weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("mlp.router.weight", "router.proj.weight", self.count, hidden)
        yield renamed("mlp.router.input_scale", "router.scale", hidden)
        yield renamed("mlp.router.expert_scale", "router.per_expert_scale", self.count)

    def expert_weights(self, hidden: int, expert: int) -> Iterator[Weight]:
        for weight in super().expert_weights(hidden, expert):
            [mapping] = weight.mappings
            yield replace(weight, mappings=(replace(mapping, hf_name=mapping.hf_name.removeprefix("mlp.")),))

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.gemma4 import put_experts_beside_mlp

        super().build(layer, provider)
        put_experts_beside_mlp(layer, provider)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "activation_func": _TANH_GELU,
            "bias_activation_fusion": False,  # Megatron has no such kernel for experts with this activation
            "moe_shared_expert_overlap": False,  # it would bypass the dense MLP's norms
        }

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        # Also kept: the inputs of the router, the experts and two more norms, and the unfused GELU's steps.
        unfused = 3 * self.top_k * self.width + 2 * self.shared_width
        return super().activations(hidden, trainer) + 4 * hidden + unfused


@dataclass(frozen=True)
class LayerScale(Part):
    """Multiplies the layer's output, residual stream included, by a frozen number."""

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield replace(renamed("mlp_bda.scale", "layer_scalar", 1), trained=False)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.gemma4 import ScaledResidual

        layer.mlp_bda = ScaledResidual


class Gemma4(Family):
    only = Family.only | {
        "attention_bias": (False,),
        **dict.fromkeys(("hidden_act", "hidden_activation"), ("gelu_pytorch_tanh",)),
        "use_bidirectional_attention": ("vision",),  # only among an image's tokens
    }
    tiny = Family.tiny | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    tiny |= {"num_key_value_heads": 8, "num_global_key_value_heads": 4, "global_head_dim": 32}

    def describe(self, config: Any) -> Architecture:
        text = config.get_text_config()
        if text.hidden_size_per_layer_input or text.num_kv_shared_layers:
            raise ValueError(
                "Gemma 4 E2B and E4B are not supported: their layers read embeddings of their own "
                "(hidden_size_per_layer_input) and earlier layers' keys (num_kv_shared_layers)"
            )
        model = Architecture.of(
            text,
            [_read_layer(text, number) for number in range(text.num_hidden_layers)],
            tied=bool(config.tie_word_embeddings),
            embedding_scale=text.hidden_size**0.5,
            logit_softcap=text.final_logit_softcapping,
            prefix="model.language_model.",
            kept=_TOWERS,
        )
        return replace(model, variants=(model.with_stacked_experts(False),) if model.experts else ())

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        text = config.get_text_config()
        # SGLang reads this name when it records the chosen experts.
        return {"text_config": {"num_experts_per_tok": text.top_k_experts}} if text.enable_moe_block else {}

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        text = shrunk["text_config"]
        text.pop("per_layer_config", None)  # transformers saves the global sizes in this form
        if text.get("enable_moe_block"):
            text |= _TINY_EXPERTS
        if text.get("final_logit_softcapping"):
            text["final_logit_softcapping"] = 100.0  # so that preflight can still make EOS likely
        return shrunk | {"vision_config": (shrunk.get("vision_config") or {}) | _TINY_TOWER}


def _read_layer(text: Any, number: int) -> Layer:
    layer_type = text.layer_types[number]
    sizes = text.per_layer_config[number]
    heads, kv_heads, size = text.num_attention_heads, sizes.num_key_value_heads, sizes.head_dim
    if heads % kv_heads:
        raise ValueError(f"{kv_heads} key-value heads do not divide num_attention_heads = {heads}")
    window = read_window(text, layer_type)
    core = Core(heads, kv_heads, size, size, _read_rope(text, size, layer_type), scale=1.0, window=window)
    attention = NormedValuesAttention(core, keys_as_values=text.attention_k_eq_v and not window)
    return attention, _read_mlp(text), PostNorms(), LayerScale()


def _read_rope(text: Any, size: int, layer_type: str) -> Rope:
    """Proportional RoPE has the frequencies of a whole head, of which only the highest rotate."""
    parameters = text.rope_parameters[layer_type]
    kind, factor = parameters["rope_type"], parameters.get("factor", 1)
    if kind == "default" and parameters.get("partial_rotary_factor", 1) == 1:
        return read_rope(text, size, layer_type)
    if kind != "proportional" or factor != 1:
        raise ValueError(f"the RoPE parameters {parameters} are not supported: SGLang would ignore some")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    frequencies, _ = ROPE_INIT_FUNCTIONS[kind](text, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()))


def _read_mlp(text: Any) -> Part:
    if not text.enable_moe_block:
        return GeluMlp(text.intermediate_size, norm="pre_feedforward_layernorm")
    return ExpertsBesideMlp(
        count=text.num_experts,
        top_k=text.top_k_experts,
        width=text.moe_intermediate_size,
        shared_width=text.intermediate_size,
        stacked=True,
    )
