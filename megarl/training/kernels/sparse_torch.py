"""The matrix products of sparse attention in plain torch, for CPUs and for float32.

`keys` is `[keys, size]`, and all heads share it. `selected` is `[tokens, slots]`: each token's indices into
`keys`, with -1 in the slots that it does not use.
"""

import torch
from torch import Tensor

SLICE_TOKENS = 64  # each has its own copy of its selected keys


def index_scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Returns the indexer's `[tokens, keys]` scores. They are causal, and the last token sees all keys."""
    scores = torch.einsum("th,thk->tk", weights, (query.float() @ keys.float().T).relu_())
    future = torch.ones_like(scores, dtype=torch.bool).triu(len(keys) - len(query) + 1)
    return scores.masked_fill_(future, -torch.inf)


def dot_with_keys(heads: Tensor, keys: Tensor, selected: Tensor, scale: float, unused: float) -> Tensor:
    """Returns the scaled dot products `[tokens, heads, slots]` in float32, with `unused` in unused slots."""
    products = heads.float() @ keys[selected].float().mT
    return products.mul_(scale).masked_fill_(selected[:, None] < 0, unused)


def sum_of_keys(weights: Tensor, keys: Tensor, selected: Tensor) -> Tensor:
    """Returns `[tokens, heads, size]`. `weights` is `[tokens, heads, slots]`, and zero in unused slots."""
    return weights @ keys[selected]


def add_to_keys(totals: Tensor, weights: Tensor, heads: Tensor, selected: Tensor) -> None:
    """The transpose of `sum_of_keys`: adds each token's weighted `heads` to its selected rows of `totals`."""
    terms = weights.mT.float() @ heads.float()
    totals.index_add_(0, selected.flatten().clamp(min=0), terms.flatten(0, 1))
