"""The kernels of `logits_torch.py` in Triton. Each reads the logits once, and allocates no temporaries."""

# Triton takes an annotation for the argument's type on the device, so only constants have one.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

SLICE_LOGITS = 2**28  # logits in one slice: 512 MiB in bfloat16
BLOCK = 4096
WARPS = 8


def summarise(logits: Tensor, targets: Tensor, temperature: float, softcap: float | None) -> Tensor:
    tokens, columns = logits.shape
    summary = logits.new_empty(4, tokens, dtype=torch.float32)
    summarise_kernel[(tokens,)](
        logits,
        targets,
        summary,
        tokens,
        columns,
        1 / temperature,
        SOFTCAP=softcap,
        BLOCK=BLOCK,
        num_warps=WARPS,
    )
    return summary


def differentiate(
    logits: Tensor,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    normaliser: Tensor,
    entropy: Tensor,
    d_logprobs: Tensor,
    d_entropy: Tensor | None,
) -> Tensor:
    tokens, columns = logits.shape
    d_entropy = torch.zeros_like(entropy) if d_entropy is None else d_entropy
    differentiate_kernel[(tokens, triton.cdiv(columns, BLOCK))](
        logits,
        targets,
        normaliser,
        entropy,
        d_logprobs,
        d_entropy,
        columns,
        1 / temperature,
        SOFTCAP=softcap,
        BLOCK=BLOCK,
        num_warps=WARPS,
    )
    return logits


@triton.jit
def _capped(logits, SOFTCAP: tl.constexpr):
    capped = logits.to(tl.float32)
    if SOFTCAP is not None:
        capped = SOFTCAP * (2 / (1 + tl.exp(capped * (-2 / SOFTCAP))) - 1)  # Triton has no tanh of its own
    return capped


@triton.jit(do_not_specialize=["tokens"])
def summarise_kernel(
    logits, targets, summary, tokens, columns, scale, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr
):
    """Runs one program for each token. As in online softmax, sums are relative to the running maximum."""
    token = tl.program_id(0)
    row = logits + token.to(tl.int64) * columns
    peak = _capped(tl.load(row), SOFTCAP) * scale
    mass = tl.zeros((), tl.float32)
    moment = tl.zeros((), tl.float32)
    for start in range(0, columns, BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside = places < columns
        scaled = _capped(tl.load(row + places, mask=inside, other=0), SOFTCAP) * scale
        new_peak = tl.maximum(peak, tl.max(tl.where(inside, scaled, peak)))
        below = tl.where(inside, scaled - new_peak, 0.0)
        exponentials = tl.where(inside, tl.exp(below), 0.0)
        shift = peak - new_peak
        moment = (moment + mass * shift) * tl.exp(shift) + tl.sum(exponentials * below)
        mass = mass * tl.exp(shift) + tl.sum(exponentials)
        peak = new_peak
    target = tl.load(targets + token)
    chosen = tl.load(row + target, mask=(target >= 0) & (target < columns), other=0)
    tl.store(summary + token, peak)
    tl.store(summary + tokens + token, mass)
    tl.store(summary + 2 * tokens + token, moment)
    tl.store(summary + 3 * tokens + token, _capped(chosen, SOFTCAP) * scale)


@triton.jit
def differentiate_kernel(
    logits,
    targets,
    normaliser,
    entropy,
    d_logprobs,
    d_entropy,
    columns,
    scale,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Runs one program for each block of a token's logits, and overwrites them with their gradient."""
    token = tl.program_id(0)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = places < columns
    block = logits + token.to(tl.int64) * columns + places
    capped = _capped(tl.load(block, mask=inside, other=0), SOFTCAP)
    logprobs = tl.where(inside, capped * scale - tl.load(normaliser + token), 0.0)
    d_logprob = tl.load(d_logprobs + token)
    factor = d_logprob + tl.load(d_entropy + token) * (logprobs + tl.load(entropy + token))
    gradient = tl.where(places == tl.load(targets + token), d_logprob, 0.0) - tl.exp(logprobs) * factor
    if SOFTCAP is not None:
        gradient *= 1 - capped * capped / (SOFTCAP * SOFTCAP)
    tl.store(block, (gradient * scale).to(logits.dtype.element_ty), mask=inside)
