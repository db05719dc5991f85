"""A 95% confidence interval for the difference between two arms' mean scores.

The interval allows for both sources of chance: an experiment could have used other seeds, and could have
been validated on other prompts. Statistically, seeds and prompts are crossed random effects. With one prompt
the result is Welch's interval, and with one seed it is the paired t interval.
"""

import math
from dataclasses import dataclass

import numpy as np

_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    value: float
    # The ends of the interval. They are None if there is only one seed and one prompt.
    low: float | None
    high: float | None


def difference_of_means(arm: np.ndarray, baseline: np.ndarray) -> Difference:
    """Both arguments are scores, `[seeds, prompts]`. They share their prompts, but not their seeds."""
    from scipy.special import stdtrit  # the quantile function of Student's t

    prompts = arm.shape[1]
    by_prompt = arm.mean(0) - baseline.mean(0)
    value = float(by_prompt.mean())

    # The terms of the difference's variance, each with its degrees of freedom.
    terms = []
    for scores in (arm, baseline):
        seeds = len(scores)
        if seeds > 1:
            terms.append((scores.mean(1).var(ddof=1) / seeds, seeds - 1))
    if prompts > 1:
        # The seeds' terms already include the noise of sampling, so it must not be counted again.
        prompt_variance = by_prompt.var(ddof=1) - _sampling_variance(arm) - _sampling_variance(baseline)
        terms.append((max(0.0, prompt_variance) / prompts, prompts - 1))
    if not terms:
        return Difference(value, None, None)

    variance = sum(term for term, _ in terms)
    if variance == 0:
        return Difference(value, value, value)
    freedom = 1 / sum((term / variance) ** 2 / degrees for term, degrees in terms)  # Satterthwaite's formula
    margin = float(stdtrit(freedom, (1 + _CONFIDENCE) / 2)) * math.sqrt(variance)
    return Difference(value, value - margin, value + margin)


def _sampling_variance(scores: np.ndarray) -> float:
    """Returns the part of the variance of a prompt's mean that neither the prompt nor the seeds explain."""
    seeds, prompts = scores.shape
    if seeds < 2:
        return 0.0
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    return float((residuals**2).sum()) / ((seeds - 1) * (prompts - 1)) / seeds
