"""Megatron's router, set up as DeepSeek-V3's is at inference."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor


class BiasedRouter(TopKRouter):
    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.frozen_expert_bias = True
        # Megatron ranks a group by so many of its experts, and these models always by two.
        if config.moe_router_group_topk and config.moe_router_topk // config.moe_router_group_topk != 2:
            self.router_replay = _GroupsByBestTwo()


class _GroupsByBestTwo:
    """Stands where the router looks for its `RouterReplay`, the one place where the choice can be changed."""

    def get_replay_topk(
        self, scores: Tensor, top_k: int, groups: int, top_groups: int, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        grouped = scores.unflatten(1, (groups, -1))
        merits = grouped.topk(2).values.sum(-1)
        dropped = torch.ones_like(merits, dtype=torch.bool).scatter(1, merits.topk(top_groups).indices, False)
        return choose(grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1), top_k)
