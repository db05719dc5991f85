"""Qwen3-VL, dense or MoE: Qwen3 with a vision tower, deepstack features and positions on three axes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.llama import Llama
from megarl.models.families.qwen3_moe import Qwen3Moe
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.experts import Experts
from megarl.models.parts.mlp import Mlp
from megarl.models.parts.part import Part
from megarl.models.table import Weight
from megarl.models.vision.qwen import DeepstackVision, shrink_tower, with_three_axes

_MROPE_SECTIONS = (24, 20, 20)  # transformers' default


@dataclass(frozen=True)
class TransposedExperts(Experts):
    """The published files stack the experts as `[experts, inputs, outputs]`, and SGLang reads them so."""

    def expert_weights(self, hidden: int, expert: int) -> Iterator[Weight]:
        for weight in super().expert_weights(hidden, expert):
            [mapping] = weight.mappings
            if self.stacked:
                count, outputs, inputs = mapping.hf_shape
                mapping = replace(mapping, hf_shape=(count, inputs, outputs), transposed=True)
            yield replace(weight, mappings=(mapping,))


class Qwen3Vl(Llama):
    only = Llama.only | {"mrope_interleaved": (True,)}  # transformers interleaves whatever this says

    def describe(self, config: Any) -> Architecture:
        return _describe(config, Mlp(config.text_config.intermediate_size))

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = shrink_tower(super().shrink(config_json), default_rotary_factor=1)
        shrunk["vision_config"]["deepstack_visual_indexes"] = [0]
        return shrunk


class Qwen3VlMoe(Qwen3Vl):
    only = Qwen3Vl.only | Qwen3Moe.only | {"norm_topk_prob": (True,)}
    tiny = Qwen3Moe.tiny | {"moe_intermediate_size": 48}

    def describe(self, config: Any) -> Architecture:
        text = config.text_config
        width = text.moe_intermediate_size
        if text.hidden_size in (width, 2 * width):
            raise ValueError(
                f"moe_intermediate_size = {width} makes the experts' matrices square, "
                "which transformers would read as the transpose of what SGLang reads"
            )
        # transformers saves the experts without transposing them.
        published, resaved = (
            _describe(config, kind(text.num_experts, text.num_experts_per_tok, width, stacked=True))
            for kind in (TransposedExperts, Experts)
        )
        return replace(published, variants=(resaved,))

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        shrunk["text_config"].pop("num_local_experts", None)  # a second name of `num_experts`
        return shrunk


def _describe(config: Any, mlp: Part) -> Architecture:
    text = config.text_config
    attention = Attention(with_three_axes(read_core(text), text, _MROPE_SECTIONS), qk_norm=True)
    vision = DeepstackVision(config)
    return Architecture.of(
        text,
        [(attention, mlp)] * text.num_hidden_layers,
        tied=bool(config.tie_word_embeddings),
        prefix="model.language_model.",
        kept=vision.prefixes,
        vision=vision,
    )
