"""Checks the trial run's rollouts and metrics: its rewards, its updates, and that all log-probs agree."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from megarl.batch import Batch
from megarl.checks.finding import Finding
from megarl.checks.reference import reference_logprobs

_MAX_GAP = 1e-4  # in float32, rounding gives under 1e-5
_COMPARED_ROWS = 8


def check_rewards(batches: Sequence[Batch]) -> Iterator[Finding]:
    """Yields one finding for each task."""
    batch = Batch.cat(list(batches))
    for task in sorted(set(batch.task)):
        rows = batch.select([row for row, name in enumerate(batch.task) if name == task])
        subject = f"rewards of {task}" if task else "rewards"
        sampled = rows.loss_multiplier > 0
        if errors := Counter(error for error in rows.error if error):
            detail = (
                f"{errors.total()} of {len(rows)} rows failed, mostly with:\n{errors.most_common(1)[0][0]}"
            )
            hint = "a model may write anything, so your code must return a reward for any text"
            yield Finding("FAILED", subject, detail, hint)
        elif not sampled.any():
            hint = "raise data.max_prompt_tokens; `megarl data --render` counts the prompts' tokens"
            yield Finding("FAILED", subject, f"none of {len(rows)} rows was sampled", hint)
        else:
            rewards = rows.reward[sampled]
            detail = f"{len(rewards)} rows graded, from {rewards.min():g} to {rewards.max():g}"
            yield Finding("ok", subject, detail)


def check_updates(steps: Sequence[Mapping[str, float]]) -> Finding:
    without_update = [step for step in steps if not step["actor/optimizer_steps"]]
    if not without_update:
        norms = ", ".join(f"{step['actor/grad_norm']:.2g}" for step in steps)
        return Finding("ok", "updates", f"{len(steps)} steps, with gradient norms of {norms}")
    step = without_update[0]
    if step["actor/non_finite_steps"]:
        return Finding("FAILED", "updates", f"the gradient of step {step['step']} was not finite")
    counts = ", ".join(f"{name} {n:g}" for name, n in step.items() if name.startswith("mask/num_") and n)
    hint = "`megarl replay` on the run's folder shows why each row was masked"
    return Finding("FAILED", "updates", f"no row trained in step {step['step']}: {counts}", hint)


def check_engine_logprobs(batches: Sequence[Batch], steps: Sequence[Mapping[str, float]]) -> Finding:
    """Compares the engine's log-probs with the trainer's, on the rows that are not stale."""
    gaps = {}
    for batch, step in zip(batches, steps, strict=True):
        fresh = batch.select(batch.weight_version == step["rollout/weight_version"])
        if "old_logprobs" in fresh:
            differences = (fresh.logprobs.values - fresh.old_logprobs.values).abs()
            if differences.isfinite().any():
                gaps[step["step"]] = float(differences.nanmean())
    if not gaps:
        return Finding("skipped", "engine against trainer", "no row has log-probs from both")
    detail = "log-probs differ by " + ", ".join(f"{gap:.1e} in step {step}" for step, gap in gaps.items())
    return _within_rounding("engine against trainer", max(gaps.values()), detail)


@torch.no_grad()
def check_trainer_logprobs(
    subject: str, batch: Batch, reference: Any, processor: Any, temperature: float
) -> Finding:
    """Compares the trainer's log-probs with those of `reference`, a transformers model with its weights."""
    trainer_logprobs = list(batch.old_logprobs.rows()) if "old_logprobs" in batch else []
    rows = [row for row, logprobs in enumerate(trainer_logprobs) if logprobs.isfinite().any()]
    if not rows:
        return Finding("skipped", subject, "the trainer computed no log-probs")
    differences = []
    stride = math.ceil(len(rows) / _COMPARED_ROWS)
    for row in rows[::stride]:
        expected = reference_logprobs(reference, processor, batch, row, temperature)
        differences.append((expected - trainer_logprobs[row]).abs()[~trainer_logprobs[row].isnan()])
    gaps = torch.cat(differences)
    detail = f"the log-probs of {len(gaps)} tokens differ by at most {gaps.max():.1e}"
    return _within_rounding(subject, float(gaps.max()), detail)


def _within_rounding(subject: str, gap: float, detail: str) -> Finding:
    hint = f"rounding cannot explain over {_MAX_GAP:g}: the two compute different models, so do not train yet"
    return Finding.of(gap < _MAX_GAP, subject, detail, hint)
