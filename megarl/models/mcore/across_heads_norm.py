"""An RMSNorm over all of a token's attention heads at once, which tensor parallelism spreads over ranks."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor


class AcrossHeadsNorm(torch.nn.Module):
    """Takes the place of Megatron's `q_layernorm` or `k_layernorm`.

    Every rank holds the whole weight and uses its own heads' part, since Megatron sums the gradients of
    these two modules over the tensor-parallel ranks.
    """

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, heads: int) -> None:
        """`hidden_size` is one head's size, and `heads` counts those of all ranks."""
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.empty(heads * hidden_size, dtype=config.params_dtype))

    def forward(self, heads: Tensor) -> Tensor:
        """`heads` is `[tokens, 1, this rank's heads, head size]`."""
        group = parallel_state.get_tensor_model_parallel_group()
        squares = torch.linalg.vector_norm(heads, dim=(-2, -1), keepdim=True, dtype=torch.float32).square()
        # Every rank adds to the sum and then uses it, so both passes need an all-reduce.
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares, group)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares, group)
        normalised = heads * torch.rsqrt(squares / len(self.weight) + self.eps)
        return normalised.to(heads.dtype) * self.weight.view(-1, *heads.shape[-2:])[group.rank()]
