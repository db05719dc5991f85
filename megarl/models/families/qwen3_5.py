"""Qwen3.5, dense or MoE, and its predecessor Qwen3-Next."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.mtp import MtpLayer, MtpNames
from megarl.models.parts.attention import Attention, read_core
from megarl.models.parts.core import Core
from megarl.models.parts.delta_net import DeltaNet
from megarl.models.parts.experts import Experts
from megarl.models.parts.mlp import Mlp, gated_weights
from megarl.models.parts.part import Part
from megarl.models.table import RowMapping, StridedRows, Weight, renamed
from megarl.models.vision.qwen import QwenVision, shrink_tower, with_three_axes

_MROPE_SECTIONS = (11, 11, 10)  # transformers' default
_MTP_NAMES = MtpNames(
    prefix="mtp.",
    embedding_norm="pre_fc_norm_embedding",
    hidden_norm="pre_fc_norm_hidden",
    projection="fc",
    layer="layers.0.",
    final_norm="norm",
)


@dataclass(frozen=True)
class GatedAttention(Attention):
    """Each head's output goes through a gate, which is projected together with its query."""

    def qkv(self, kind: str, *columns: int) -> Weight:
        core = self.core
        size = core.key_size
        queries = core.heads // core.kv_heads * size
        period = 2 * queries + 2 * size  # a key-value head's queries, gates, key and value

        def mapping(
            name: str, heads: int, start: int, count: int, hf_rows: StridedRows | None = None
        ) -> RowMapping:
            return RowMapping(
                f"self_attn.{name}.{kind}",
                (heads * size, *columns),
                StridedRows(start, count, period),
                hf_rows,
            )

        mappings = (
            mapping("q_proj", 2 * core.heads, 0, queries, hf_rows=StridedRows(0, size, 2 * size)),
            mapping("q_proj", 2 * core.heads, queries, queries, hf_rows=StridedRows(size, size, 2 * size)),
            mapping("k_proj", core.kv_heads, 2 * queries, size),
            mapping("v_proj", core.kv_heads, 2 * queries + size, size),
        )
        return Weight(
            f"self_attention.linear_qkv.{kind}", (core.kv_heads * period, *columns), mappings, split=True
        )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"attention_output_gate": True}

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        return super().activations(hidden, trainer) + 3 * self.core.heads * self.core.value_size


@dataclass(frozen=True)
class GatedSharedExperts(Experts):
    """The shared expert's output goes through a gate."""

    def shared_weights(self, hidden: int) -> Iterator[Weight]:
        yield from gated_weights("mlp.shared_experts", "mlp.shared_expert", hidden, self.shared_width)
        yield renamed("mlp.shared_experts.gate_weight", "mlp.shared_expert_gate.weight", 1, hidden)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"moe_shared_expert_gate": True}


class Qwen35(Family):
    only = Family.only | {
        "attention_bias": (False,),
        # transformers and SGLang would disagree on other values, as only one of them reads each of these.
        "attn_output_gate": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
        "output_gate_type": ("silu", "swish"),
    }
    tiny = Family.tiny | {
        "head_dim": 32,  # a quarter of it gets RoPE
        "full_attention_interval": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }

    def describe(self, config: Any) -> Architecture:
        text = config.get_text_config()
        core = read_core(text) if config is text else with_three_axes(read_core(text), text, _MROPE_SECTIONS)
        model = _describe(text, core, self.read_mlp(text), files_by_head=False)
        text_only = replace(model, tied=bool(config.tie_word_embeddings), kept=("mtp.", "model.visual."))
        multimodal = replace(text_only, prefix="model.language_model.")
        forms = [text_only, multimodal] if config is text else [multimodal]
        if model.experts:
            forms += [form.with_stacked_experts(False) for form in forms]
        vision = None if config is text else QwenVision(config)
        return replace(forms[0], variants=tuple(forms[1:]), vision=vision)

    def read_mlp(self, text: Any) -> Part:
        return Mlp(text.intermediate_size)

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        return shrink_tower(super().shrink(config_json), default_rotary_factor=0.25)


class Qwen35Moe(Qwen35):
    only = Qwen35.only | {"norm_topk_prob": (True,)}
    tiny = Qwen35.tiny | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    tiny |= {"shared_expert_intermediate_size": 32}

    def read_mlp(self, text: Any) -> Part:
        return replace(_read_experts(text), stacked=True)


class Qwen3Next(Family):
    only = Qwen35.only
    tiny = Qwen35Moe.tiny

    def describe(self, config: Any) -> Architecture:
        experts = replace(_read_experts(config), normalised=config.norm_topk_prob)
        model = replace(_describe(config, read_core(config), experts, files_by_head=True), kept=("mtp.",))
        return replace(model, variants=(model.with_stacked_experts(),))


def _read_experts(text: Any) -> Experts:
    return GatedSharedExperts(
        count=text.num_experts,
        top_k=text.num_experts_per_tok,
        width=text.moe_intermediate_size,
        shared_width=text.shared_expert_intermediate_size,
    )


def _describe(text: Any, core: Core, mlp: Part, *, files_by_head: bool) -> Architecture:
    _check_layer_types(text)
    delta_net = DeltaNet(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_size=text.linear_key_head_dim,
        value_size=text.linear_value_head_dim,
        taps=text.linear_conv_kernel_dim,
        files_by_head=files_by_head,
    )
    attention_by_type = {
        "linear_attention": delta_net,
        "full_attention": GatedAttention(core, qk_norm=True),
    }
    return Architecture.of(
        text,
        [(attention_by_type[layer_type], mlp) for layer_type in text.layer_types],
        zero_centred_norms=True,
        published_mtp=_read_mtp_layer(text, attention_by_type["full_attention"], mlp),
    )


def _read_mtp_layer(text: Any, attention: Part, mlp: Part) -> MtpLayer | None:
    """Qwen3-Next's config.json does not mention its MTP layer, so there the files decide."""
    if getattr(text, "mtp_num_hidden_layers", 1) != 1 or getattr(text, "mtp_use_dedicated_embeddings", False):
        return None
    return MtpLayer((attention, replace(mlp, stacked=False) if isinstance(mlp, Experts) else mlp), _MTP_NAMES)


def _check_layer_types(text: Any) -> None:
    """Checks that `layer_types` follows a fixed interval, since SGLang reads only the interval."""
    layer_types = text.layer_types
    if "full_attention" not in layer_types:
        raise ValueError("a model with no layer of full attention is not supported")
    interval = getattr(text, "full_attention_interval", layer_types.index("full_attention") + 1)
    expected = [
        "linear_attention" if (n + 1) % interval else "full_attention" for n in range(len(layer_types))
    ]
    if layer_types != expected:
        raise ValueError(
            f"layer_types must have full attention once in every {interval} layers, in the last of them"
        )
