"""Log-probs and entropy from hidden states, over a sharded vocabulary, without holding the logits."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_LOGITS = 2**25  # logits computed at a time: 128 MiB in float32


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

    The gradient of `hidden` is this rank's share; the caller sums it over the group.
    """
    first = group.rank() * len(weight) if group else 0
    return _Head.apply(hidden, weight, targets - first, temperature, max(0, vocab - first), group)


def _chunks(hidden: Tensor, weight: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, CHUNK_LOGITS // max(1, len(weight)))
    for start in range(0, len(hidden), step):
        rows = slice(start, start + step)
        yield rows, (hidden[rows] @ weight.T).float().div_(temperature)


def _own(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The tokens whose target is in this rank's rows, and those rows."""
    tokens = ((targets >= 0) & (targets < width)).nonzero().flatten()
    return tokens, targets[tokens]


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
        real = weight[:real_rows]  # padding rows are no tokens, and take no probability
        peak = torch.full((len(hidden),), torch.finfo(torch.float32).min, device=hidden.device)
        mass, moment, chosen = sums = torch.zeros(3, len(hidden), device=hidden.device)
        for rows, logits in _chunks(hidden, real, temperature) if len(real) else ():
            tokens, columns = _own(targets[rows], len(real))
            chosen[rows][tokens] = logits[tokens, columns]
            peak[rows] = logits.amax(dim=1)
            exponentials = logits.sub_(peak[rows, None]).exp()
            mass[rows] = exponentials.sum(dim=1)
            moment[rows] = exponentials.mul_(logits).sum(dim=1)
        if group and group.size() > 1 and len(hidden):
            own_peak = peak.clone()
            dist.all_reduce(peak, dist.ReduceOp.MAX, group)
            shift = (own_peak - peak).clamp_(min=-1e4)
            moment.add_(mass * shift).mul_(shift.exp())
            mass.mul_(shift.exp())
            dist.all_reduce(sums, group=group)
        normaliser, entropy = peak + mass.log(), mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, targets, normaliser, entropy)
        ctx.temperature, ctx.real_rows = temperature, real_rows
        ctx.set_materialize_grads(False)
        return chosen - normaliser, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, normaliser, entropy = ctx.saved_tensors
        real = weight[: ctx.real_rows]
        d_logprobs = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs
        d_hidden, d_weight = torch.zeros_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for rows, logits in _chunks(hidden, real, ctx.temperature) if len(real) else ():
            logits.sub_(normaliser[rows, None])
            # d logit = d_logprob * (one_hot - p) - d_entropy * p * (log p + entropy)
            factor = d_logprobs[rows, None]
            if d_entropy is not None:
                factor = (logits + entropy[rows, None]).mul_(d_entropy[rows, None]).add_(factor)
            d_logits = logits.exp_().mul_(factor).neg_()
            tokens, columns = _own(targets[rows], len(real))
            d_logits[tokens, columns] += d_logprobs[rows][tokens]
            d_logits = d_logits.div_(ctx.temperature).to(hidden.dtype)
            d_hidden[rows] = d_logits @ real
            if hidden.dtype == torch.float32:
                d_weight[: len(real)].addmm_(d_logits.T, hidden[rows])
            else:
                d_weight[: len(real)] += d_logits.T @ hidden[rows]
        return d_hidden, d_weight.to(weight.dtype), None, None, None, None
