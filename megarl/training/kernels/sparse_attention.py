"""DeepSeek Sparse Attention (DSA): an indexer selects each token's top k keys, and it attends to those alone.

Both steps take a slice of the tokens at a time, and the backward pass computes the scores again, so memory is
linear in the number of tokens. Megatron's kernels do not fit: they take each query's keys to be one range,
which a shared prefix is not, or they need TileLang or FlashMLA and have no CPU path.
"""

import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from megarl.batch.packing import Packed
from megarl.training.device import to_device
from megarl.training.kernels import sparse_torch

_SLOT_ALIGNMENT = 16  # Triton compiles a slower kernel for other sizes


def kernels_for(heads: Tensor) -> ModuleType:
    if not heads.is_cuda or heads.dtype == torch.float32:
        return sparse_torch
    from megarl.training.kernels import sparse_triton

    return sparse_triton


class Run(NamedTuple):
    """Consecutive queries that attend causally to `keys`, so that the last of them sees all."""

    queries: int
    keys: Tensor  # indices into the tokens of all context-parallel ranks


def runs_within(packed: Packed, tokens: range) -> list[Run]:
    """Cuts a micro-batch's runs down to the queries in `tokens`."""
    keys = torch.arange(len(packed.tokens)) if packed.keys is None else packed.keys
    runs = []
    stop = 0
    for count, run_keys in zip(packed.query_lengths, to_device(keys).split(packed.key_lengths), strict=True):
        start, stop = stop, stop + count
        if queries := range(max(start, tokens.start), min(stop, tokens.stop)):
            runs.append(Run(len(queries), run_keys[: len(run_keys) - (stop - queries.stop)]))
    return runs


@torch.no_grad()
def select_keys(query: Tensor, weights: Tensor, keys: Tensor, runs: list[Run], top_k: int) -> Tensor:
    """Returns `[tokens, slots]`: the indices of each token's `top_k` best keys, and -1 in unused slots.

    A key's score is the sum over the indexer's heads of `weights * relu(query . key)`. `query` is
    `[tokens, heads, size]`, `weights` is `[tokens, heads]` in float32, and `keys` is `[keys, size]`.
    """
    kernels = kernels_for(query)
    most = min(top_k, max(len(run.keys) for run in runs))
    slots = math.ceil(most / _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
    selected = query.new_full((len(query), slots), -1, dtype=torch.int32)
    counts = [run.queries for run in runs]
    for run, run_query, run_weights, run_selected in zip(
        runs, query.split(counts), weights.split(counts), selected.split(counts), strict=True
    ):
        prefix = len(run.keys) - run.queries
        # The first `top_k` tokens of a row have no choice to make.
        early = min(max(top_k - prefix, 0), run.queries)
        if early:
            seen = run.keys[: prefix + early]
            run_selected[:early, : len(seen)] = (seen + 1).expand(early, -1).tril(prefix) - 1
        run_keys = keys[run.keys]
        for part in _slices(early, run.queries, kernels.SLICE_TOKENS):
            scores = kernels.index_scores(run_query[part], run_weights[part], run_keys[: prefix + part.stop])
            run_selected[part, :top_k] = run.keys[scores.topk(top_k, sorted=False).indices]
    return selected


def sparse_attention(query: Tensor, keys: Tensor, selected: Tensor, value_size: int, scale: float) -> Tensor:
    """Attends to the `selected` keys, which all heads share. A key's first `value_size` make its value.

    `query` is `[tokens, heads, size]` and `keys` is `[keys, size]`. Returns `[tokens, heads, value_size]`.
    """
    return _SparseAttention.apply(query.contiguous(), keys.contiguous(), selected, value_size, scale)


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, keys: Tensor, selected: Tensor, value_size: int, scale: float
    ) -> Tensor:
        kernels = kernels_for(query)
        output = query.new_empty(*query.shape[:2], value_size)
        for part in _slices(0, len(query), kernels.SLICE_TOKENS):
            probabilities = kernels.dot_with_keys(
                query[part], keys, selected[part], scale, -math.inf
            ).softmax(2)
            output[part] = kernels.sum_of_keys(
                probabilities.to(keys.dtype), keys[:, :value_size], selected[part]
            )
        ctx.save_for_backward(query, keys, selected)
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, selected = ctx.saved_tensors
        kernels = kernels_for(query)
        values = keys[:, : d_output.shape[2]]
        d_query = torch.empty_like(query)
        d_keys = torch.zeros_like(keys, dtype=torch.float32)
        for part in _slices(0, len(query), kernels.SLICE_TOKENS):
            slots, d_part = selected[part], d_output[part].contiguous()
            probabilities = kernels.dot_with_keys(query[part], keys, slots, ctx.scale, -math.inf).softmax(2)
            # The softmax's backward pass is linear, so the scale can be applied before it.
            d_probabilities = kernels.dot_with_keys(d_part, values, slots, ctx.scale, 0.0)
            d_scores = torch.ops.aten._softmax_backward_data(d_probabilities, probabilities, 2, torch.float32)
            d_scores = d_scores.to(keys.dtype)
            d_query[part] = kernels.sum_of_keys(d_scores, keys, slots)
            # Atomic additions are the slowest step, so one call adds the gradients as a key and as a value.
            weights = torch.cat([d_scores, probabilities.to(keys.dtype)], dim=1)
            heads = torch.cat([query[part], pad(d_part, (0, keys.shape[1] - values.shape[1]))], dim=1)
            kernels.add_to_keys(d_keys, weights, heads, slots)
        return d_query, d_keys.to(keys.dtype), None, None, None


def _slices(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
