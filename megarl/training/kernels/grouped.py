"""Products in which each expert multiplies its own tokens with its own matrices, in one call for all."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, pad

from megarl.training.device import to_device

_ALIGNMENT = 16  # bytes, of which the kernel wants every row to have a multiple


def grouped_low_rank(x: Tensor, a: Tensor, b: Tensor, tokens_per_expert: Sequence[int] | Tensor) -> Tensor:
    """`x @ a[e].T @ b[e].T` for the tokens of each expert `e`, which follow one another in `x`.

    `x` is `[tokens, inputs]`, `a` is `[experts, rank, inputs]`, and `b` is `[experts, outputs, rank]`.
    """
    if not len(x):  # the kernel refuses that, and the factors must still get their gradient of zeros
        return linear(linear(x, a[0]), b[0])
    counts = torch.as_tensor(tokens_per_expert)
    counts = to_device(counts) if counts.is_cpu else counts
    ends, has_tokens, outputs = counts.cumsum(0, dtype=torch.int32), counts[:, None, None] > 0, b.shape[1]
    x = _aligned(x, axes=1)
    for factor in (a, b):
        # On Blackwell, the kernel may leave the gradient of an expert without tokens uninitialised.
        x = grouped_mm(x, _aligned(factor.where(has_tokens, 0), axes=2).mT, offs=ends)
    return x[:, :outputs]


def _aligned(tensor: Tensor, axes: int) -> Tensor:
    """Contiguous, with its last axes padded with zeros to sizes that the kernel takes."""
    multiple = _ALIGNMENT // tensor.itemsize
    padding = [extra for size in tensor.shape[: -axes - 1 : -1] for extra in (0, -size % multiple)]
    return (pad(tensor, padding) if any(padding) else tensor).contiguous()
