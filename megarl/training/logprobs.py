"""Computes log-probs and entropy from hidden states without ever holding all the logits.

The vocabulary, which tensor parallelism may shard, is processed one slice at a time. Each slice's logits are
reduced to a *summary* of four numbers for each token. With z = logits / temperature and d = z - max z, they
are `peak` = max z, `mass` = sum exp(d), `moment` = sum d exp(d), and `chosen` = the target token's z. The
summaries of all slices and ranks merge into the result. The backward pass computes the logits again.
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
    softcap: float | None = None,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probs and the entropies, each float32 `[tokens]`.

    `weight` is this rank's shard of the padded output matrix. The gradient of `hidden` covers only that
    shard, so the caller must sum it over `group`. If `weight` has Megatron's `main_grad`, its gradient is
    added there. With `softcap`, a logit x becomes softcap * tanh(x / softcap) before the temperature applies.
    """
    first = group.rank() * len(weight) if group else 0
    real_rows = min(len(weight), max(0, vocab - first))  # rows that pad the vocabulary get no probability
    return _LogprobsAndEntropy.apply(hidden, weight, targets - first, temperature, softcap, real_rows, group)


def kernels_for(hidden: Tensor) -> ModuleType:
    if hidden.is_cpu:
        return logits_torch
    from megarl.training.kernels import logits_triton

    return logits_triton


def _vocab_slices(hidden: Tensor, rows: int) -> Iterator[slice]:
    if not len(hidden):
        return
    # A multiple of 128 keeps the matrix products on the tensor cores' fast path.
    width = max(1, kernels_for(hidden).SLICE_LOGITS // len(hidden) // 128) * 128
    for start in range(0, rows, width):
        yield slice(start, min(rows, start + width))


def _merge(summaries: Tensor) -> Tensor:
    """Merges the `[parts, 4, tokens]` summaries of parts of the vocabulary into one `[4, tokens]` summary."""
    peaks, masses, moments, chosen = summaries.unbind(1)
    peak = peaks.amax(0)
    shifts = (peaks - peak).clamp(min=-1e4)
    scales = shifts.exp()
    mass = (masses * scales).sum(0)
    moment = ((moments + masses * shifts) * scales).sum(0)
    return torch.stack([peak, mass, moment, chosen.sum(0)])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the float32 `total`, in place."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cpu:  # torch's CPU kernels have no `out_dtype`
        total.add_(left @ right)
    else:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


class _LogprobsAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
        softcap: float | None,
        real_rows: int,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        # Start from a summary that changes nothing, since a rank may hold only padding rows.
        empty_summary = hidden.new_zeros(4, len(hidden), dtype=torch.float32)
        empty_summary[0].fill_(torch.finfo(torch.float32).min)
        summaries = [empty_summary]
        for rows in _vocab_slices(hidden, real_rows):
            logits = hidden @ weight[rows].T
            summaries.append(
                kernels_for(hidden).summarise(logits, targets - rows.start, temperature, softcap)
            )
            del logits  # before the next slice is allocated
        summary = _merge(torch.stack(summaries))
        if group and group.size() > 1 and len(hidden):
            rank_summaries = summary.new_empty(group.size(), *summary.shape)
            dist.all_gather(list(rank_summaries), summary, group)
            summary = _merge(rank_summaries)
        peak, mass, moment, chosen = summary
        normaliser = peak + mass.log()
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, targets, normaliser, entropy)
        # `save_for_backward` might return the weight without its `main_grad` attribute.
        ctx.weight, ctx.temperature, ctx.softcap, ctx.real_rows = weight, temperature, softcap, real_rows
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
        for rows in _vocab_slices(hidden, ctx.real_rows):
            d_logits = kernels_for(hidden).differentiate(
                hidden @ weight[rows].T,
                targets - rows.start,
                temperature,
                ctx.softcap,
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
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None, None


def _mark_as_added(weight: Any) -> Tensor | None:
    """Tells Megatron that the gradient is already in `main_grad`, and returns a placeholder for autograd."""
    # Tied weights: the embedding's gradient will trigger DDP's hook.
    if getattr(weight, "zero_out_wgrad", False):
        return None
    weight.grad_added_to_main_grad = True
    return torch.empty_like(weight)  # never read, but DDP's hook runs only if there is a gradient
