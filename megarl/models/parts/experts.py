"""A mixture-of-experts (MoE) layer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.mlp import gated_weights
from megarl.models.parts.part import Divisor, Part, SpecProvider
from megarl.models.table import RowMapping, StridedRows, Weight, renamed


@dataclass(frozen=True)
class Experts(Part):
    """Gated MLPs, of which a softmax router chooses `top_k` for each token."""

    count: int
    top_k: int
    width: int  # one expert's intermediate size
    normalised: bool = True  # whether the chosen experts' weights add up to 1
    shared_width: int = 0  # the intermediate size of the shared expert, which every token uses
    stacked: bool = False  # whether the files stack a layer's experts in two 3-D tensors

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ValueError(
                f"num_experts_per_tok = {self.top_k} "
                f"must be between 1 and the number of experts, {self.count}"
            )

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", hidden)
        yield from self.router_weights(hidden)
        for expert in range(self.count):
            yield from self.expert_weights(hidden, expert)
        if self.shared_width:
            yield from self.shared_weights(hidden)

    def router_weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("mlp.router.weight", "mlp.gate.weight", self.count, hidden)

    def expert_weights(self, hidden: int, expert: int) -> Iterator[Weight]:
        module = f"mlp.experts.experts.{expert}"
        width = self.width
        gate, up, down = gated_weights(module, f"mlp.experts.{expert}", hidden, width, expert)
        if not self.stacked:
            yield from (gate, up, down)
            return
        gate_up = RowMapping("mlp.experts.gate_up_proj", (self.count, 2 * width, hidden), expert=expert)
        yield replace(gate, mappings=(replace(gate_up, hf_rows=StridedRows(0, width, 2 * width)),))
        yield replace(up, mappings=(replace(gate_up, hf_rows=StridedRows(width, width, 2 * width)),))
        yield replace(
            down, mappings=(RowMapping("mlp.experts.down_proj", (self.count, hidden, width), expert=expert),)
        )

    def shared_weights(self, hidden: int) -> Iterator[Weight]:
        return gated_weights("mlp.shared_experts", "mlp.shared_experts", hidden, self.shared_width)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.moe import use_experts

        use_experts(layer, provider, self.count)

    def settings(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.count,
            "moe_ffn_hidden_size": self.width,
            "moe_router_topk": self.top_k,
            "moe_router_pre_softmax": not self.normalised,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
        }

    def divisors(self) -> Iterator[Divisor]:
        yield Divisor("ep", self.count, "experts of the model")
        yield Divisor("etp", self.width, "hidden units of an expert")
        yield Divisor("tp", self.shared_width, "hidden units of the shared expert")

    def products(self, hidden: int) -> int:
        return hidden * (self.count + 3 * (self.top_k * self.width + self.shared_width))

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        return self.top_k * (3 * self.width + 2 * hidden * trainer.etp) + 3 * self.shared_width

    def recomputed(self, trainer: TrainerConfig) -> float:
        recomputes_activation = trainer.recompute == "selective" and trainer.transformer_engine
        return self.top_k * self.width if recomputes_activation else 0
