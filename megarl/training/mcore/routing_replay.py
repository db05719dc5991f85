"""Routes each token to the experts that the engine chose, so that both run the same policy."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.training.device import to_device


class _Replay:
    """Stands where a Megatron router looks for its `RouterReplay`.

    Megatron's own keeps a queue of micro-batches. This reads the one that the layer is called with,
    which is right under any pipeline schedule and under recomputation.
    """

    chosen: Tensor

    def __init__(self, own_rule: Any) -> None:
        self._own_rule = own_rule  # what stood here before, if the router's choice is not Megatron's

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
        if self._own_rule:
            _, free = self._own_rule.get_replay_topk(scores, top_k, groups, group_top_k, choose)
        else:
            _, free = choose(scores, top_k, groups, group_top_k)
        experts = torch.where(chosen < 0, free, chosen)
        return scores.gather(1, experts), experts


def replay_experts_in(chunk: Any) -> None:
    for layer in chunk.decoder.layers:
        if layer.is_moe_layer:
            router = layer.mlp.router
            replay = router.router_replay = _Replay(router.router_replay)
            layer.register_forward_pre_hook(replay.read_choices, with_kwargs=True)
