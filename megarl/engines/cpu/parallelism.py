"""Makes SGLang's DP attention and expert parallelism work on a CPU."""

from typing import Any

import torch
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe import fused_moe_native
from sglang.srt.model_executor import forward_batch_info
from torch import Tensor


def enable_dp_attention() -> None:
    """Selects SGLang's CPU copies and collectives, which it otherwise uses only on its own CPU platform."""
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    parallel_state._is_cpu = forward_batch_info._is_cpu = True
    group = parallel_state.GroupCoordinator
    group.reduce_scatterv = group._deterministic_reduce_scatterv  # the usual one needs NCCL


def enable_expert_parallelism() -> None:
    """Skips the experts of other ranks. Those have the id -1, which only the GPU kernels know to skip."""
    run_experts = fused_moe_native.moe_forward_native

    def run_own_experts(layer: Any, hidden: Tensor, routing: Any, config: Any) -> Tensor:
        tokens, choices = (routing.topk_ids >= 0).nonzero(as_tuple=True)
        output = torch.zeros_like(hidden)
        if not len(tokens):
            return output
        # A row for each pair of a token and one of this rank's experts.
        own = routing._replace(
            topk_ids=routing.topk_ids[tokens, choices, None],
            topk_weights=routing.topk_weights[tokens, choices, None],
        )
        return output.index_add_(0, tokens, run_experts(layer, hidden[tokens], own, config))

    fused_moe_native.moe_forward_native = run_own_experts
