"""DeepSeek-V3's mixture of experts, which GLM-4.5 has too."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.models.mtp import MtpLayer, MtpNames
from megarl.models.parts.experts import Experts
from megarl.models.parts.mlp import Mlp
from megarl.models.parts.part import Part, SpecProvider
from megarl.models.table import Weight, renamed

# The MoE fields of `Family.tiny`, for the families that use these experts.
TINY = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}


@dataclass(frozen=True)
class BiasedExperts(Experts):
    """Experts with sigmoid routing that is limited to the `top_groups` best of `groups` groups.

    A frozen bias affects which experts are chosen, but not how their outputs are weighted.
    """

    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k == 1:  # Megatron would not normalise a single expert's weight
            raise ValueError("num_experts_per_tok = 1 is not supported")
        group_size, remainder = divmod(self.count, self.groups)
        too_few_experts = self.top_groups * group_size < self.top_k
        if remainder or group_size < 2 or self.top_groups > self.groups or too_few_experts:
            raise ValueError(
                f"n_group = {self.groups} and topk_group = {self.top_groups} "
                f"cannot choose {self.top_k} of {self.count} experts: the groups must be equal, with at "
                "least 2 experts each, and the chosen groups must hold enough experts"
            )

    def router_weights(self, hidden: int) -> Iterator[Weight]:
        yield from super().router_weights(hidden)
        bias = renamed("mlp.router.expert_bias", "mlp.gate.e_score_correction_bias", self.count)
        yield replace(bias, trained=False)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.moe import BiasedRouter

        super().build(layer, provider)
        layer.mlp.keywords["submodules"].router = BiasedRouter

    def settings(self) -> dict[str, Any]:
        limited = self.top_groups < self.groups
        return super().settings() | {
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_bias_update_rate": 0.0,
            "moe_router_num_groups": self.groups if limited else None,
            "moe_router_group_topk": self.top_groups if limited else None,
            "moe_router_topk_scaling_factor": self.scale,
        }


def read_mlps(config: Any) -> list[Part]:
    """Returns each layer's MLP part. The first `first_k_dense_replace` are dense, and the rest are MoE."""
    experts = BiasedExperts(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        width=config.moe_intermediate_size,
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    dense = Mlp(config.intermediate_size)
    layers = range(config.num_hidden_layers)
    return [dense if layer < config.first_k_dense_replace else experts for layer in layers]


def prediction_layers(config: Any) -> tuple[str, ...]:
    """Returns the HF prefixes of the multi-token prediction (MTP) layers, which follow the main ones."""
    first = config.num_hidden_layers
    return tuple(f"model.layers.{first + extra}." for extra in range(config.num_mtp_layers or 0))


def read_mtp_layer(config: Any, last_layer: tuple[Part, ...]) -> MtpLayer | None:
    """Describes the MTP layer, if there is exactly one. It always has experts."""
    prefixes = prediction_layers(config)
    if len(prefixes) != 1 or not isinstance(last_layer[-1], Experts):
        return None
    names = MtpNames(
        prefix=prefixes[0],
        embedding_norm="enorm",
        hidden_norm="hnorm",
        projection="eh_proj",
        layer="",
        final_norm="shared_head.norm",
        embedding_copy="embed_tokens.weight",
        head_copy="shared_head.head.weight",
    )
    return MtpLayer(last_layer, names)
