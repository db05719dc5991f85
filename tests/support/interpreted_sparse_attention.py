"""Sparse attention's Triton kernels under Triton's interpreter. Run by `test_sparse_attention.py`.

In a process of its own, since Triton decides whether to interpret when it is imported.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch

from megarl.training.kernels import sparse_torch, sparse_triton

# No size is a multiple of its tile, and each takes more than one.
sparse_triton.INDEX_TILE = {"TOKENS": 16, "KEYS": 16}
sparse_triton.DOT_TILE = sparse_triton.SUM_TILE = sparse_triton.ADD_TILE = {
    "HEADS": 16,
    "SLOTS": 16,
    "SIZE": 16,
}
torch.manual_seed(0)
keys, heads = torch.randn(30, 24), torch.randn(2, 18, 24)
selected = torch.stack([torch.randperm(30)[:20] for _ in heads]).int()
selected[0, 7:] = -1
weights = torch.randn(2, 18, 20) * (selected[:, None] >= 0)
index_query, index_weights = torch.randn(19, 3, 24), torch.randn(19, 3)


def results(kernels):
    totals = torch.ones_like(keys)
    kernels.add_to_keys(totals, weights, heads, selected)
    return [
        totals,
        kernels.index_scores(index_query, index_weights, keys),
        kernels.dot_with_keys(heads, keys, selected, 0.3, -torch.inf),
        kernels.dot_with_keys(heads[..., :20].contiguous(), keys[:, :20], selected, 0.3, 0.0),
        kernels.sum_of_keys(weights, keys[:, :20], selected),
    ]


torch.testing.assert_close(results(sparse_triton), results(sparse_torch), atol=1e-4, rtol=1e-4)
