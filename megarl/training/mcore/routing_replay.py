"""Routing replay (`replay_experts`): sends each token to the experts that the engine chose for it.

Rounding can make the trainer's router choose other experts than the engine's did. With replay, both run the
same policy.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.training.device import to_device


class _RouterReplay:
    """Implements the interface of Megatron's `RouterReplay`.

    Megatron's own class keeps a queue of micro-batches. This one reads the micro-batch that the layer is
    called with, which is correct under any pipeline schedule and under activation checkpointing.
    """

    chosen: Tensor

    def __init__(self, custom_topk: Any) -> None:
        # The router's previous `router_replay`, if its family changes the top-k rule.
        self._custom_topk = custom_topk

    def read_choices(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        experts = kwargs["packed_seq_params"].packed.experts
        chosen = experts.unflatten(1, (layer.config.num_layers, -1))[:, layer.layer_number - 1]
        if layer.config.sequence_parallel:
            parts = chosen.chunk(layer.config.tensor_model_parallel_size)
            chosen = parts[parallel_state.get_tensor_model_parallel_rank()]
        self.chosen = chosen

    def get_replay_topk(
        self, scores: Tensor, top_k: int, groups: Any, group_top_k: Any, choose: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        chosen = to_device(self.chosen.contiguous()).long()
        if self._custom_topk:
            _, router_choice = self._custom_topk.get_replay_topk(scores, top_k, groups, group_top_k, choose)
        else:
            _, router_choice = choose(scores, top_k, groups, group_top_k)
        experts = torch.where(chosen < 0, router_choice, chosen)  # -1: the engine gave no choice
        return scores.gather(1, experts), experts


def enable_routing_replay(chunk: Any) -> None:
    for layer in chunk.decoder.layers:
        if layer.is_moe_layer:
            router = layer.mlp.router
            replay = router.router_replay = _RouterReplay(router.router_replay)
            layer.register_forward_pre_hook(replay.read_choices, with_kwargs=True)
