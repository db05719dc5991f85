"""The forward and backward kernels of `logprobs.py`, for one `[tokens, columns]` slice of the logits.

Both may overwrite the logits. A target is a column of the slice, and out of range if its token is in another
slice.
"""

import torch
from torch import Tensor

SLICE_LOGITS = 2**25  # logits in one slice: 128 MiB in float32


def summarise(logits: Tensor, targets: Tensor, temperature: float, softcap: float | None) -> Tensor:
    """Returns the `[4, tokens]` summary that `logprobs.py` defines: peak, mass, moment and chosen."""
    scaled = _capped(logits, softcap).div_(temperature)
    columns, inside = _clamp(targets, logits)
    chosen = scaled.gather(1, columns)[:, 0].where(inside, 0)
    peak = scaled.amax(dim=1)
    exponentials = scaled.sub_(peak[:, None]).exp()
    mass = exponentials.sum(dim=1)
    return torch.stack([peak, mass, exponentials.mul_(scaled).sum(dim=1), chosen])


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
    """The logits' gradient: (d_logprob (one_hot - p) - d_entropy p (log p + entropy)) / temperature."""
    capped = _capped(logits, softcap)
    slope = 1 - (capped / softcap).square_() if softcap else None
    logprobs = capped.div_(temperature).sub_(normaliser[:, None])
    factor = d_logprobs[:, None]
    if d_entropy is not None:
        factor = (logprobs + entropy[:, None]).mul_(d_entropy[:, None]).add_(factor)
    gradient = logprobs.exp_().mul_(factor).neg_()
    columns, inside = _clamp(targets, logits)
    gradient.scatter_add_(1, columns, d_logprobs.where(inside, 0)[:, None])
    if slope is not None:
        gradient.mul_(slope)
    return gradient.div_(temperature).to(logits.dtype)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits.float().div_(softcap).tanh_().mul_(softcap) if softcap else logits.float()


def _clamp(targets: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    columns = targets.clamp(0, logits.shape[1] - 1)
    return columns[:, None], columns == targets
