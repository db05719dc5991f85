"""Routes each token to the experts that the engine chose, so that both run the same policy."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from megarl.training.device import to_device


class _Replay:
    """Stands where a Megatron router looks for its `RouterReplay`.

    Megatron's own keeps a queue of micro-batches. This reads the one that the layer is called with,
    which is right under any pipeline schedule and under recomputation.
    """

    chosen: Tensor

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
        experts = torch.where(chosen < 0, choose(scores, top_k, groups, group_top_k)[1], chosen)
        return scores.gather(1, experts), experts


def replay_experts_in(chunk: GPTModel) -> None:
    for layer in chunk.decoder.layers:
        replay = layer.mlp.router.router_replay = _Replay()
        layer.register_forward_pre_hook(replay.read_choices, with_kwargs=True)
