"""Sparse attention's kernels against a loop over tokens, and the memory that they take."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megarl.batch.packing import pack
from megarl.checks.doctor import sparse_checks
from megarl.errors import RunError
from megarl.training.kernels import sparse_torch
from megarl.training.kernels.sparse_attention import Run, runs_within, select_keys, sparse_attention
from tests.support.branching import branching_batch
from tests.support.workers import ROOT


def visible_keys(packed):
    """For each of a rank's tokens, the keys that dense attention would see."""
    keys = torch.arange(len(packed.tokens)) if packed.keys is None else packed.keys
    for count, run in zip(packed.query_lengths, keys.split(packed.key_lengths), strict=True):
        yield from (run[: len(run) - later] for later in reversed(range(count)))


@pytest.mark.parametrize(
    ("share_prompts", "cp_size", "top_k"), [(False, 1, 5), (True, 1, 1), (True, 2, 9), (True, 3, 1000)]
)
def test_any_share_of_the_tokens_gets_what_a_loop_gives(monkeypatch, share_prompts, cp_size, top_k):
    monkeypatch.setattr(sparse_torch, "SLICE_TOKENS", 3)
    torch.manual_seed(top_k)
    packed = pack(branching_batch(top_k), share_prompts=share_prompts, cp_size=cp_size, cp_rank=cp_size - 1)
    tokens = range(len(packed.tokens) // 5, len(packed.tokens) * 4 // 5)
    index_query, weights = torch.randn(len(tokens), 32, 4), torch.randn(len(tokens), 32)
    index_keys = torch.randn(packed.stream_length, 4)
    query = torch.randn(len(tokens), 3, 10, requires_grad=True)
    keys = torch.randn(packed.stream_length, 10, requires_grad=True)

    selected = select_keys(index_query, weights, index_keys, runs_within(packed, tokens), top_k)
    expected = []
    for token, visible in enumerate(list(visible_keys(packed))[tokens.start : tokens.stop]):
        scores = weights[token] @ (index_query[token] @ index_keys[visible].T).relu()
        best = visible[scores.argsort(descending=True)[:top_k]]
        assert sorted(selected[token][selected[token] >= 0].tolist()) == sorted(best.tolist())
        expected.append((query[token] @ keys[best].T * 0.4).softmax(1) @ keys[best, :7])

    upstream = torch.randn(len(tokens), 3, 7)
    ours, theirs = (
        (output, *torch.autograd.grad(output, (query, keys), upstream))
        for output in (sparse_attention(query, keys, selected, 7, 0.4), torch.stack(expected))
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


def test_no_tensor_has_tokens_by_tokens_elements():
    tokens, heads = 2048, 4
    query, keys = (
        torch.randn(tokens, heads, 8, requires_grad=True),
        torch.randn(tokens, 8, requires_grad=True),
    )
    with LargestTensor() as largest:
        selected = select_keys(
            query, torch.randn(tokens, heads), keys, [Run(tokens, torch.arange(tokens))], 64
        )
        sparse_attention(query, keys, selected, 6, 1.0).sum().backward()
    assert largest.size == sparse_torch.SLICE_TOKENS * heads * tokens < tokens * tokens


def test_the_triton_kernels_equal_the_torch_ones():
    subprocess.run([sys.executable, "-m", "tests.support.interpreted_sparse_attention"], cwd=ROOT, check=True)


def test_the_doctor_passes_the_kernels_and_fails_a_wrong_indexer(monkeypatch):
    assert "gradient error" in sparse_checks.selection_and_attention(None, None)
    right = sparse_torch.index_scores
    monkeypatch.setattr(
        sparse_torch, "index_scores", lambda query, weights, keys: right(-query, weights, keys)
    )
    with pytest.raises(RunError, match="wrong selections"):
        sparse_checks.selection_and_attention(None, None)
