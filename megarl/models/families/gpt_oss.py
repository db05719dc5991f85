"""OpenAI's gpt-oss."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture
from megarl.models.family import Family
from megarl.models.parts.attention import Attention, read_core, read_window
from megarl.models.parts.experts import Experts
from megarl.models.parts.part import SpecProvider
from megarl.models.table import RowMapping, StridedRows, Weight, renamed

_SWIGLU_ALPHA = 1.702  # the factor inside the sigmoid of Megatron's `quick_gelu`
_CLAMPED_COPIES = 2  # the activation keeps clamped gates and clamped values for its backward pass


@dataclass(frozen=True)
class SinkAttention(Attention):
    """Attention with a learned sink for each head, and a bias on the output projection."""

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield from super().weights(hidden)
        yield renamed("self_attention.linear_proj.bias", "self_attn.o_proj.bias", hidden)
        sinks = "self_attention.core_attention.softmax_offset"
        yield renamed(sinks, "self_attn.sinks", self.core.heads, split=True)


@dataclass(frozen=True)
class ClampedExperts(Experts):
    """Experts with biases and a clamped activation.

    The files stack their matrices transposed, with the gate and up projections in alternating rows.
    """

    limit: float = 7.0  # the activation's inputs are clamped to this

    def router_weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("mlp.router.weight", "mlp.router.weight", self.count, hidden)
        yield renamed("mlp.router.bias", "mlp.router.bias", self.count)

    def expert_weights(self, hidden: int, expert: int) -> Iterator[Weight]:
        def stacked(name: str, *shape: int) -> RowMapping:
            return RowMapping(
                f"mlp.experts.{name}", (self.count, *shape), expert=expert, transposed=len(shape) == 2
            )

        def weight(key: str, mapping: RowMapping, *shape: int, split: bool = True) -> Weight:
            return Weight(f"mlp.experts.experts.{expert}.{key}", shape, (mapping,), split, expert)

        width = self.width
        matrix = stacked("gate_up_proj", hidden, 2 * width)
        bias = stacked("gate_up_proj_bias", 2 * width)
        for half, rows in (("w", StridedRows(0, 1, 2)), ("v", StridedRows(1, 1, 2))):
            yield weight(f"linear_fc1.weight_{half}", replace(matrix, hf_rows=rows), width, hidden)
            yield weight(f"linear_fc1.bias_{half}", replace(bias, hf_rows=rows), width)
        yield weight("linear_fc2.weight", stacked("down_proj", width, hidden), hidden, width)
        yield weight("linear_fc2.bias", stacked("down_proj_bias", hidden), hidden, split=False)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.moe import fix_expert_biases

        super().build(layer, provider)
        fix_expert_biases(layer, provider)

    def settings(self) -> dict[str, Any]:
        from megarl.models.mcore.moe import GPT_OSS_ACTIVATION

        return super().settings() | {
            "add_bias_linear": True,
            "activation_func": GPT_OSS_ACTIVATION,
            "activation_func_clamp_value": self.limit,
            "glu_linear_offset": 1.0,
        }

    def limits(self) -> Mapping[str, str]:
        return {"etp": "Megatron cannot split experts that have biases"}

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        return super().activations(hidden, trainer) + self.top_k * _CLAMPED_COPIES * self.width

    def recomputed(self, trainer: TrainerConfig) -> float:
        return super().recomputed(trainer) * (1 + _CLAMPED_COPIES)


class GptOss(Family):
    only = Family.only | {
        "attention_bias": (True,),
        "partial_rotary_factor": (1,),
        "swiglu_alpha": (_SWIGLU_ALPHA,),
        "hidden_act_alpha": (_SWIGLU_ALPHA,),  # SGLang's name for the same
    }
    tiny = Family.tiny | {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 8}

    def describe(self, config: Any) -> Architecture:
        core = replace(read_core(config), sinks=True)
        experts = ClampedExperts(
            count=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            width=config.intermediate_size,
            stacked=True,
            limit=config.swiglu_limit,
        )
        cores = [replace(core, window=read_window(config, kind)) for kind in config.layer_types]
        return Architecture.of(config, [(SinkAttention(core, qkv_bias=True), experts) for core in cores])
