"""Gemma 3: `gemma3_text`, and the text part of `gemma3`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture, Layer
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_core, read_window
from megarl.models.parts.mlp import Mlp
from megarl.models.parts.part import Part, SpecProvider
from megarl.models.table import Weight, renamed


@dataclass(frozen=True)
class GeluMlp(Mlp):
    def settings(self) -> dict[str, Any]:
        # Megatron's GELU is Gemma's tanh approximation only when it is fused, so it is fused on CPUs too.
        gelu = {"activation_func": torch.nn.functional.gelu, "bias_activation_fusion": True}
        return super().settings() | gelu


@dataclass(frozen=True)
class PostNorms(Part):
    """Normalises the outputs of attention and of the MLP before they join the residual stream."""

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("self_attention.post_norm.weight", "post_attention_layernorm.weight", hidden)
        yield renamed("mlp.post_norm.weight", "post_feedforward_layernorm.weight", hidden)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.post_norms import add_post_norms

        add_post_norms(layer, provider)

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        return 2 * hidden * (1 if trainer.uses_sequence_parallel else trainer.tp)


class Gemma3(Family):
    only = Family.only | {
        "attention_bias": (False,),
        "attn_logit_softcapping": (),
        "final_logit_softcapping": (),
        **dict.fromkeys(("hidden_act", "hidden_activation"), ("gelu_pytorch_tanh",)),
        "use_bidirectional_attention": (False,),
    }
    tiny = Family.tiny | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

    def describe(self, config: Any) -> Architecture:
        text_config = config.get_text_config()
        if text_config.rope_parameters["sliding_attention"]["rope_type"] != "default":
            raise ValueError("scaled RoPE in layers with a window is not supported: SGLang would ignore it")
        model = Architecture.of(
            text_config,
            [_read_layer(text_config, layer_type) for layer_type in text_config.layer_types],
            tied=bool(config.tie_word_embeddings),
            zero_centred_norms=True,
            embedding_scale=text_config.hidden_size**0.5,
        )
        if config is text_config:
            return model
        # A multimodal model has other names in published files than in transformers' memory.
        tower = ("vision_tower.", "multi_modal_projector.")
        in_memory = replace(
            model, prefix="model.language_model.", kept=tuple(f"model.{name}" for name in tower)
        )
        published = replace(
            model, prefix="language_model.model.", head="language_model.lm_head.weight", kept=tower
        )
        return replace(published, variants=(in_memory,))

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        if "text_config" in shrunk:
            tower = {
                "num_hidden_layers": 1,
                "hidden_size": 64,
                "intermediate_size": 64,
                "num_attention_heads": 4,
            }
            shrunk["vision_config"] = (shrunk.get("vision_config") or {}) | tower
        return shrunk


def _read_layer(text_config: Any, layer_type: str) -> Layer:
    window = read_window(text_config, layer_type)
    core = replace(
        read_core(text_config, layer_type), scale=text_config.query_pre_attn_scalar**-0.5, window=window
    )
    mlp = GeluMlp(text_config.intermediate_size, norm="pre_feedforward_layernorm")
    return Attention(core, qk_norm=True), mlp, PostNorms()
