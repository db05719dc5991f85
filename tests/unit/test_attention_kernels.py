"""Attention over runs against a loop over single queries. FlashAttention's compiled kernels are replaced."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.training.kernels.attention import attention_by_run, flash_attention


def one_query_at_a_time(query, key, value, stream, core, sinks):
    outputs, first_key = [], 0
    for queries, keys in zip(stream.packed.query_lengths, stream.packed.key_lengths, strict=True):
        for position in range(keys - queries, keys):
            oldest = max(0, position + 1 - (core.window or keys))
            seen = slice(first_key + oldest, first_key + position + 1)
            heads = []
            for head in range(core.heads):
                group = head * core.kv_heads // core.heads
                weights = (key[seen, group] @ query[len(outputs), head] * core.scale).exp()
                total = weights.sum() + (sinks[head].exp() if core.sinks else 0)
                heads.append(weights @ value[seen, group] / total)
            outputs.append(torch.stack(heads))
        first_key += keys
    return torch.stack(outputs)


def _scores(query, key, query_bounds, key_bounds, scale, window_size_left=None, window_size_right=None):
    assert window_size_right in (None, 0)
    lengths = zip(query_bounds.diff().tolist(), key_bounds.diff().tolist(), strict=True)
    reach = len(key) if window_size_left is None else window_size_left
    visible = torch.block_diag(*(torch.ones(q, k).tril(k - q).triu(k - q - reach) for q, k in lengths))
    return torch.einsum("qhd,khd->hqk", query, key) * scale + visible.log()


def _flash_forward(query, key, value, query_bounds, key_bounds, _q, _k, dropout, causal, _debug, **options):
    assert causal and not dropout
    key, value = (heads.repeat_interleave(query.shape[1] // key.shape[1], 1) for heads in (key, value))
    scores = _scores(query, key, query_bounds, key_bounds, **options)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(2), value)
    return output, scores.logsumexp(2), torch.empty(2), torch.empty(0), torch.empty(0)


def _flash_backward(
    gradient, query, key, value, output, log_total, query_bounds, key_bounds, *rest, **options
):
    """As the kernel does, it trusts the output and the denominators that it is given."""
    _q, _k, dropout, causal, _random_state, _unused = rest
    assert causal and not dropout
    copies = query.shape[1] // key.shape[1]
    key, value = (heads.repeat_interleave(copies, 1) for heads in (key, value))
    weights = (_scores(query, key, query_bounds, key_bounds, **options) - log_total[..., None]).exp()
    of_weights = torch.einsum("qhd,khd->hqk", gradient, value)
    of_scores = weights * (of_weights - (gradient * output).sum(2).T[..., None]) * options["scale"]
    of_key = torch.einsum("hqk,qhd->khd", of_scores, query).unflatten(1, (-1, copies)).sum(2)
    of_value = torch.einsum("hqk,qhd->khd", weights, gradient).unflatten(1, (-1, copies)).sum(2)
    return torch.einsum("hqk,khd->qhd", of_scores, key), of_key, of_value


@pytest.fixture(scope="module", autouse=True)
def flash_kernels_in_torch():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield


def random_runs(chance):
    query_lengths = [chance.randint(1, 7) for _ in range(chance.randint(1, 3))]
    key_lengths = [queries + chance.choice([0, 0, 1, 6]) for queries in query_lengths]
    return SimpleNamespace(
        packed=SimpleNamespace(query_lengths=query_lengths, key_lengths=key_lengths),
        cu_seqlens_q=torch.tensor([0, *itertools.accumulate(query_lengths)]),
        cu_seqlens_kv=torch.tensor([0, *itertools.accumulate(key_lengths)]),
        max_seqlen_q=max(query_lengths),
        max_seqlen_kv=max(key_lengths),
    )


@pytest.mark.parametrize("kernel", [attention_by_run, flash_attention])
@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_outputs_and_gradients_equal_the_loops(kernel, window, has_sinks):
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(8):
        stream = random_runs(chance)
        core = Core(4, chance.choice([1, 2, 4]), 8, 8, Rope(()), 0.3, window, has_sinks)
        query = torch.randn(stream.cu_seqlens_q[-1], core.heads, 8)
        key, value = torch.randn(2, stream.cu_seqlens_kv[-1], core.kv_heads, 8)
        sinks = torch.randn(core.heads) if has_sinks else None
        inputs = [tensor.requires_grad_() for tensor in (query, key, value, sinks) if tensor is not None]
        upstream, results = torch.randn_like(query), []
        for attend in (kernel, one_query_at_a_time):
            output = attend(query, key, value, stream, core, sinks)
            results.append([output, *torch.autograd.grad(output, inputs, upstream)])
        torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
