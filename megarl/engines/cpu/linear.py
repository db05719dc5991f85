"""A float32 linear layer for the few rows of a decoding step, where torch's takes up to twice as long.

From four rows on, MKL repacks the weights for every product. The two forms here let it read them in place.
"""

import torch
from torch import Tensor

_BLOCK = 32  # weight rows in each of the small products, which MKL does not pack
_BLOCKED_ROWS = range(4, 12)
_TRANSPOSED_ROWS = range(12, 65)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = len(x) if x.ndim == 2 and x.dtype == torch.float32 else 0
    if rows in _BLOCKED_ROWS and len(weight) % _BLOCK == 0:
        blocks = weight.unflatten(0, (-1, _BLOCK)).mT
        output = torch.bmm(x.expand(len(blocks), -1, -1), blocks).transpose(0, 1).flatten(1)
    elif rows in _TRANSPOSED_ROWS:
        output = torch.mm(weight, x.T).T
    else:
        return torch.nn.functional.linear(x, weight, bias)
    return output.contiguous() if bias is None else output.contiguous().add_(bias)
