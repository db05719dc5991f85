"""Torch's variable-length FlashAttention operators for CPU tensors, with the real kernels' limits."""

import functools

import torch

from tests.support.transformer_engine_on_cpu.kernels import CALLS


@functools.cache  # which also keeps the library alive
def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library


def _scores(query, key, query_bounds, key_bounds, scale, window_size_left=None, window_size_right=None):
    assert window_size_right in (None, 0)
    lengths = zip(query_bounds.diff().tolist(), key_bounds.diff().tolist(), strict=True)
    reach = len(key) if window_size_left is None else window_size_left
    visible = torch.block_diag(*(torch.ones(q, k).tril(k - q).triu(k - q - reach) for q, k in lengths))
    return torch.einsum("qhd,khd->hqk", query.float(), key) * scale + visible.log()


def _for_each_head(query, key, value):
    size = query.shape[2]
    assert size == key.shape[2] == value.shape[2] and size % 8 == 0 and size <= 256
    return (heads.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for heads in (key, value))


def _forward(query, key, value, query_bounds, key_bounds, _q, _k, dropout, causal, _debug, **options):
    assert causal and not dropout
    CALLS["flash_attention_forward"] += 1
    key, value = _for_each_head(query, key, value)
    scores = _scores(query, key, query_bounds, key_bounds, **options)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(2), value).to(query.dtype).contiguous()
    return output, scores.logsumexp(2), torch.empty(2), torch.empty(0), torch.empty(0)


def _backward(gradient, query, key, value, output, log_total, query_bounds, key_bounds, *rest, **options):
    """As the kernel does, it trusts the output and the denominators that it is given."""
    _q, _k, dropout, causal, _random_state, _unused = rest
    assert causal and not dropout
    CALLS["flash_attention_backward"] += 1
    gradient, copies = gradient.float(), query.shape[1] // key.shape[1]
    key, value = _for_each_head(query, key, value)
    weights = (_scores(query, key, query_bounds, key_bounds, **options) - log_total[..., None]).exp()
    of_weights = torch.einsum("qhd,khd->hqk", gradient, value)
    of_scores = weights * (of_weights - (gradient * output).sum(2).T[..., None]) * options["scale"]
    of_query = torch.einsum("hqk,khd->qhd", of_scores, key)
    of_key = torch.einsum("hqk,qhd->khd", of_scores, query.float()).unflatten(1, (-1, copies)).sum(2)
    of_value = torch.einsum("hqk,qhd->khd", weights, gradient).unflatten(1, (-1, copies)).sum(2)
    return tuple(each.to(query.dtype) for each in (of_query, of_key, of_value))
