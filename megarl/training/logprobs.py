"""Log-probs and entropy from hidden states, over a sharded vocabulary, without holding the logits.

The vocabulary is taken a slice at a time. Each slice's logits come down to four numbers a token, and those of
all slices and ranks to the result. The backward pass computes the logits again.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.training.kernels import logits_torch


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    temperature: float,
    vocab: int,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Float32 `[tokens]` each. `weight` is this rank's rows of the padded output matrix.

    The gradient of `hidden` is this rank's share; the caller sums it over the group. If `weight` has
    Megatron's `main_grad`, its gradient is added there.
    """
    first = group.rank() * len(weight) if group else 0
    real_rows = min(len(weight), max(0, vocab - first))  # padding rows are no tokens, and take no probability
    return _Head.apply(hidden, weight, targets - first, temperature, real_rows, group)


def kernels_for(hidden: Tensor) -> ModuleType:
    if hidden.is_cpu:
        return logits_torch
    from megarl.training.kernels import logits_triton

    return logits_triton


def _slices(hidden: Tensor, rows: int) -> Iterator[slice]:
    if not len(hidden):
        return
    # A multiple of 128 keeps the matrix products on the tensor cores' fast path.
    width = max(1, kernels_for(hidden).SLICE_LOGITS // len(hidden) // 128) * 128
    for start in range(0, rows, width):
        yield slice(start, min(rows, start + width))


def _merge(summaries: Tensor) -> Tensor:
    """`[parts, 4, tokens]` summaries of parts of the vocabulary, as the `[4, tokens]` of their union."""
    peaks, masses, moments, chosen = summaries.unbind(1)
    peak = peaks.amax(0)
    shifts = (peaks - peak).clamp(min=-1e4)
    scales = shifts.exp()
    mass, moment = (masses * scales).sum(0), ((moments + masses * shifts) * scales).sum(0)
    return torch.stack([peak, mass, moment, chosen.sum(0)])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds to a float32 total, in place."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cpu:  # which has no product of mixed types
        total.add_(left @ right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        real_rows: int,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        nothing = hidden.new_zeros(4, len(hidden), dtype=torch.float32)  # all that a rank of padding has
        nothing[0].fill_(torch.finfo(torch.float32).min)
        summaries = [nothing]
        for rows in _slices(hidden, real_rows):
            logits = hidden @ weight[rows].T
            summaries.append(kernels_for(hidden).summarise(logits, targets - rows.start, temperature))
            del logits  # before the next are made
        summary = _merge(torch.stack(summaries))
        if group and group.size() > 1 and len(hidden):
            of_ranks = summary.new_empty(group.size(), *summary.shape)
            dist.all_gather(list(of_ranks), summary, group)
            summary = _merge(of_ranks)
        peak, mass, moment, chosen = summary
        normaliser, entropy = peak + mass.log(), mass.log() - moment / mass
        ctx.save_for_backward(hidden, targets, normaliser, entropy)
        # Not saved with the others, which may come back without their attributes.
        ctx.weight, ctx.temperature, ctx.real_rows = weight, temperature, real_rows
        ctx.set_materialize_grads(False)
        return chosen - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, normaliser, entropy = ctx.saved_tensors
        weight, temperature = ctx.weight, ctx.temperature
        d_logprobs = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs.contiguous()
        d_entropy = None if d_entropy is None else d_entropy.contiguous()
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = getattr(weight, "main_grad", None)
        in_place = d_weight is not None
        if weight.requires_grad and not in_place:
            d_weight = torch.zeros_like(weight, dtype=torch.float32)
        for rows in _slices(hidden, ctx.real_rows):
            d_logits = kernels_for(hidden).differentiate(
                hidden @ weight[rows].T,
                targets - rows.start,
                temperature,
                normaliser,
                entropy,
                d_logprobs,
                d_entropy,
            )
            _add_product(d_hidden, d_logits, weight[rows])
            if d_weight is not None:
                _add_product(d_weight[rows], d_logits.T, hidden)
            del d_logits
        if d_weight is not None:
            d_weight = _mark_as_added(weight) if in_place else d_weight.to(weight.dtype)
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None


def _mark_as_added(weight: Any) -> Tensor | None:
    """What autograd gets for a weight whose gradient is already in `main_grad`."""
    if getattr(weight, "zero_out_wgrad", False):  # tied: the embedding's gradient is yet to come, as usual
        return None
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)  # never read; Megatron's hook only wants there to be one
