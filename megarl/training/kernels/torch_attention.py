"""Torch's kernels for attention over runs of queries, each of which ends at the last of its run of keys.

Tensors are `[tokens, heads, head size]`, with one head size. `sinks` has a score for each head of queries.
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
    """The runs of one kernel call. Their bounds are on the device, and are the kernels' `cu_seqlens`."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_bounds: Tensor
    key_bounds: Tensor
    keys: Tensor | None  # where the keys are in the stream; None if they are just the queries

    @classmethod
    def of(cls, query_lengths: list[int], key_lengths: list[int], keys: Tensor | None = None) -> Self:
        def bounds(lengths: list[int]) -> Tensor:
            return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))

        places = None if keys is None else to_device(keys)
        return cls(query_lengths, key_lengths, bounds(query_lengths), bounds(key_lengths), places)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, runs: AttentionRuns, core: Core, sinks: Tensor | None = None
) -> Tensor:
    """Torch's variable-length FlashAttention."""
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
    """A sink only adds to a softmax's denominator, and the backward kernel takes that as it is given."""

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
        output, of_keys, *random_state, _ = _flash_forward(query, key, value, bounds, options)
        log_total = torch.logaddexp(of_keys, sinks.float()[:, None])  # [heads, tokens]
        output.mul_((of_keys - log_total).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, log_total, sinks)
        ctx.arguments, ctx.options = (*bounds, 0.0, True, *random_state), options  # no dropout; causal
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_total, sinks = ctx.saved_tensors
        of_heads = torch.ops.aten._flash_attention_backward(
            gradient.contiguous(), query, key, value, output, log_total, *ctx.arguments, **ctx.options
        )
        sunk = (sinks.float()[:, None] - log_total).exp()
        of_sinks = -(sunk * (gradient.float() * output).sum(-1).T).sum(1)
        return *of_heads, of_sinks.to(sinks.dtype), None, None


def attention_by_run(
    query: Tensor, key: Tensor, value: Tensor, runs: AttentionRuns, core: Core, sinks: Tensor | None = None
) -> Tensor:
    """One fused kernel call a run: for CPUs, and for float32, which FlashAttention lacks."""

    def split(heads: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        heads = heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1)
        return heads.transpose(0, 1)[None].split(lengths, dim=2)

    queries = split(query, runs.query_lengths)
    keys, values = split(key, runs.key_lengths), split(value, runs.key_lengths)
    outputs = [_attend(q, k, v, core, sinks) for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, core: Core, sinks: Tensor | None) -> Tensor:
    """One run, whose tensors are `[1, heads, tokens, head size]`."""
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
    """Adds a key that has no value, and channels in which each query's product with it is its head's."""
    query = torch.cat([query, products[:, None, None].expand(*query.shape[:-1], HEAD_ALIGNMENT)], dim=-1)
    key, value = (pad(heads, (0, HEAD_ALIGNMENT, 1, 0)) for heads in (key, value))
    key[:, :, 0, -1] = 1
    return [query, key, value]
