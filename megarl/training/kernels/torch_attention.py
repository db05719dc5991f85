"""Torch's attention kernels, applied to the runs of a packed micro-batch.

A *run* is a stretch of queries with its own list of keys (see `batch/packing.py`). It may have more keys than
queries, so the causal mask is aligned to the bottom right: the last query sees all keys.

Tensors are `[tokens, heads, head size]`, all with the same head size. `sinks` has one score for each query
head.
"""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from megarl.models.parts.core import Core
from megarl.training.device import to_device

HEAD_ALIGNMENT = 8  # fused kernels want head sizes that are multiples of this


@dataclass(frozen=True)
class AttentionRuns:
    """The runs of one kernel call. The bounds are on the device, and are the kernels' `cu_seqlens`."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: Tensor
    key_bounds: Tensor
    keys: Tensor | None  # the keys' indices in the packed stream; None if each run attends only to itself

    @classmethod
    def of(cls, query_lengths: list[int], key_lengths: list[int], keys: Tensor | None = None) -> Self:
        def bounds(lengths: list[int]) -> Tensor:
            return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))

        places = None if keys is None else to_device(keys)
        return cls(query_lengths, key_lengths, bounds(query_lengths), bounds(key_lengths), places)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, runs: AttentionRuns, core: Core, sinks: Tensor | None = None
) -> Tensor:
    """Runs torch's variable-length FlashAttention."""
    bounds = (runs.query_bounds, runs.key_bounds, max(runs.query_lengths), max(runs.key_lengths))
    options: dict[str, Any] = {"scale": core.scale}
    if core.window:
        options |= {"window_size_left": core.window - 1, "window_size_right": 0}
    if sinks is None:
        return _flash_forward(query, key, value, bounds, options)[0]
    return _FlashWithSinks.apply(query, key, value, sinks, bounds, options)


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, bounds: Any, options: dict[str, Any]) -> Any:
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, **options
    )


class _FlashWithSinks(torch.autograd.Function):
    """FlashAttention with attention sinks.

    A sink only adds to the softmax's denominator. The backward kernel is handed that denominator as a
    log-sum-exp, so it needs no change.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: Any,
        options: dict[str, Any],
    ) -> Tensor:
        output, log_sum_exp, *random_state, _ = _flash_forward(query, key, value, bounds, options)
        log_total = torch.logaddexp(log_sum_exp, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((log_sum_exp - log_total).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.arguments = (*bounds, 0.0, True, *random_state)  # no dropout; causal
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_total, sinks = ctx.saved_tensors
        d_qkv = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), query, key, value, output, log_total, *ctx.arguments, **ctx.options
        )
        sink_probabilities = (sinks.float()[:, None] - log_total).exp()
        d_sinks = -(sink_probabilities * (gradient.float() * output).sum(-1).T).sum(1)
        return *d_qkv, d_sinks.to(sinks.dtype), None, None


def attention_by_run(
    query: Tensor, key: Tensor, value: Tensor, runs: AttentionRuns, core: Core, sinks: Tensor | None = None
) -> Tensor:
    """Calls SDPA once for each run. It is used on CPUs, and for what FlashAttention cannot take."""

    def split(heads: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        heads = heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1)
        return heads.transpose(0, 1)[None].split(lengths, dim=2)

    queries = split(query, runs.query_lengths)
    keys, values = split(key, runs.key_lengths), split(value, runs.key_lengths)
    outputs = [_attend(q, k, v, core, sinks) for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, core: Core, sinks: Tensor | None) -> Tensor:
    """Attends within one run, whose tensors are `[1, heads, tokens, head size]`."""
    size = value.shape[-1]
    if sinks is not None:
        query, key, value = _sinks_as_first_key(query, key, value, (sinks / core.scale).to(query.dtype))
    queries, keys = query.shape[2], key.shape[2]
    if core.window and core.window < keys:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        visible = visible.tril(keys - queries).triu(keys - queries - core.window + 1)
        if sinks is not None:
            visible[:, 0] = True
    else:
        visible = causal_lower_right(queries, keys)
    output = scaled_dot_product_attention(query, key, value, visible, scale=core.scale)
    return output if sinks is None else output[..., :size]


def _sinks_as_first_key(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> list[Tensor]:
    """Emulates sinks with an extra first key whose value is zero.

    Extra channels make each query's dot product with that key equal to its head's entry in `products`.
    """
    query = torch.cat([query, products[:, None, None].expand(*query.shape[:-1], HEAD_ALIGNMENT)], dim=-1)
    key, value = (pad(heads, (0, HEAD_ALIGNMENT, 1, 0)) for heads in (key, value))
    key[:, :, 0, -1] = 1
    return [query, key, value]
