"""The grouped GEMM of the experts' LoRA adapters, which serves all experts in one call."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

from megarl.training.device import to_device

_ALIGNMENT = 16  # the kernel needs each row's size in bytes to be a multiple of this


def grouped_low_rank(x: Tensor, a: Tensor, b: Tensor, tokens_per_expert: Sequence[int] | Tensor) -> Tensor:
    """Computes `x @ a[e].T @ b[e].T` for the tokens of each expert `e`. `x` is sorted by expert.

    `x` is `[tokens, inputs]`, `a` is `[experts, rank, inputs]`, and `b` is `[experts, outputs, rank]`.
    """
    if not len(x):  # the kernel refuses empty input, but the factors still need a gradient of zeros
        return linear(linear(x, a[0]), b[0])
    counts = torch.as_tensor(tokens_per_expert)
    counts = to_device(counts) if counts.is_cpu else counts
    ends = counts.cumsum(0, dtype=torch.int32)
    has_tokens = counts[:, None, None] > 0
    outputs = b.shape[1]
    x = _aligned(x, axes=1)
    for factor in (a, b):
        # On Blackwell, the kernel may leave the gradient of an expert without tokens uninitialised.
        x = grouped_mm(x, _aligned(factor.where(has_tokens, 0), axes=2).mT, offs=ends)
    return x[:, :outputs]


def _aligned(tensor: Tensor, axes: int) -> Tensor:
    """Returns a contiguous tensor whose last `axes` axes are padded to sizes that the kernel accepts."""
    multiple = _ALIGNMENT // tensor.itemsize
    padding = [extra for size in tensor.shape[: -axes - 1 : -1] for extra in (0, -size % multiple)]
    return (pad(tensor, padding) if any(padding) else tensor).contiguous()
