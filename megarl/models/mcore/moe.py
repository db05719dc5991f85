"""Megatron's mixture-of-experts layer, with the changes that DeepSeek-V3's router and gpt-oss need."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec_for_backend
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megarl.models.parts.part import SpecProvider

GPT_OSS_ACTIVATION = quick_gelu  # Megatron compares by identity to choose its fused kernel


def use_experts(layer: Any, provider: SpecProvider, num_experts: int) -> None:
    """Replaces the MLP in a layer's spec with Megatron's MoE layer."""
    layer.mlp = get_moe_module_spec_for_backend(provider.backend, num_experts, provider.grouped_gemm)
    # The router needs this norm's output too, so the norm is never fused into a linear layer.
    layer.pre_mlp_layernorm = provider.norm
    layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)


def fix_expert_biases(layer: Any, provider: SpecProvider) -> None:
    """Makes Megatron's ungrouped experts handle their biases as the grouped ones already do."""
    if not (provider.transformer_engine and provider.grouped_gemm):
        expert = layer.mlp.keywords["submodules"].experts.keywords["submodules"]
        expert.linear_fc1 = functools.partial(_biased_up_projection, expert.linear_fc1)
        expert.linear_fc2 = functools.partial(_biased_down_projection, expert.linear_fc2)


def _biased_up_projection(build_linear: Any, *args: Any, **kwargs: Any) -> Any:
    # The layer must add its own bias: the fused activation would add it only after clamping.
    return build_linear(*args, **kwargs | {"skip_bias_add": False})


def _biased_down_projection(build_linear: Any, *args: Any, **kwargs: Any) -> Any:
    linear = build_linear(*args, **kwargs)
    # Megatron adds the bias in place, which autograd forbids on the layer's own output.
    linear.register_forward_hook(lambda _module, _inputs, outputs: (outputs[0].clone(), outputs[1]))
    # Megatron would sum the bias's gradient over tensor-parallel ranks, which hold different experts.
    linear.bias.sequence_parallel = False
    return linear


class BiasedRouter(TopKRouter):
    """Megatron's router, with a frozen expert bias and DeepSeek-V3's way of ranking groups."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.frozen_expert_bias = True
        # Megatron scores a group by its best top_k / group_topk experts, but these models always by the best
        # two.
        if config.moe_router_group_topk and config.moe_router_topk // config.moe_router_group_topk != 2:
            self.router_replay = _GroupsByBestTwo()


class _GroupsByBestTwo:
    """Implements Megatron's `RouterReplay` interface, the router's only hook for changing its choice."""

    def get_replay_topk(
        self, scores: Tensor, top_k: int, groups: int, top_groups: int, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        grouped = scores.unflatten(1, (groups, -1))
        group_scores = grouped.topk(2).values.sum(-1)
        dropped = torch.ones_like(group_scores, dtype=torch.bool).scatter(
            1, group_scores.topk(top_groups).indices, False
        )
        return choose(grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1), top_k)
