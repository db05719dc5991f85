"""The difference between two arms, with an interval that allows for other seeds and for other prompts."""

import math
from dataclasses import dataclass

import numpy as np

_LEVEL = 0.95


@dataclass(frozen=True)
class Difference:
    value: float
    low: float | None  # None with one seed and one prompt
    high: float | None


def difference(arm: np.ndarray, baseline: np.ndarray) -> Difference:
    """Of the means. Each is `[seeds, prompts]`, over the same prompts; their seeds are independent.

    Seeds and prompts are crossed random effects. The spread of the seeds' means already holds the noise of
    sampling, so that is taken out of the prompts' spread. With one prompt this is Welch's interval, and
    with one seed the paired one.
    """
    from scipy.special import stdtrit  # Student's quantile

    by_prompt, prompts = arm.mean(0) - baseline.mean(0), arm.shape[1]
    value = float(by_prompt.mean())
    # Parts of the difference's variance, each with its degrees of freedom.
    parts = [(own.mean(1).var(ddof=1) / len(own), len(own) - 1) for own in (arm, baseline) if len(own) > 1]
    if prompts > 1:
        spread = by_prompt.var(ddof=1) - _noise(arm) - _noise(baseline)
        parts.append((max(0.0, spread) / prompts, prompts - 1))
    if not parts:
        return Difference(value, None, None)
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return Difference(value, value, value)
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)  # Satterthwaite
    margin = float(stdtrit(freedom, (1 + _LEVEL) / 2)) * math.sqrt(variance)
    return Difference(value, value - margin, value + margin)


def _noise(scores: np.ndarray) -> float:
    """The variance of a prompt's mean that neither its prompt nor its seeds explain."""
    seeds, prompts = scores.shape
    if seeds < 2:
        return 0.0
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    return float((residuals**2).sum()) / ((seeds - 1) * (prompts - 1)) / seeds
