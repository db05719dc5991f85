"""What the small run's files show."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from megarl.batch import Batch
from megarl.checks.finding import Finding

_MAX_GAP = 1e-4  # in float32, rounding gives under 1e-5
_COMPARED_ROWS = 8


def judge_gradings(batches: Sequence[Batch]) -> Iterator[Finding]:
    """One finding for each task."""
    batch = Batch.cat(list(batches))
    for task in sorted(set(batch.task)):
        own = batch.select([row for row, name in enumerate(batch.task) if name == task])
        subject, sampled = f"rewards of {task}" if task else "rewards", own.loss_multiplier > 0
        if errors := Counter(error for error in own.error if error):
            detail = f"{errors.total()} of {len(own)} rows failed, most with:\n{errors.most_common(1)[0][0]}"
            yield Finding("FAILED", subject, detail, "a model may write anything, so give such text a reward")
        elif not sampled.any():
            cure = "raise data.max_prompt_tokens; `megarl data --render` counts the prompts' tokens"
            yield Finding("FAILED", subject, f"none of {len(own)} rows was sampled", cure)
        else:
            rewards = own.reward[sampled]
            detail = f"{len(rewards)} rows graded, from {rewards.min():g} to {rewards.max():g}"
            yield Finding("ok", subject, detail)


def judge_updates(steps: Sequence[Mapping[str, float]]) -> Finding:
    idle = [step for step in steps if not step["actor/optimizer_steps"]]
    if not idle:
        norms = ", ".join(f"{step['actor/grad_norm']:.2g}" for step in steps)
        return Finding("ok", "updates", f"{len(steps)} steps, with gradient norms of {norms}")
    step = idle[0]
    if step["actor/non_finite_steps"]:
        return Finding("FAILED", "updates", f"the gradient of step {step['step']} was not finite")
    counts = ", ".join(f"{name} {n:g}" for name, n in step.items() if name.startswith("mask/num_") and n)
    cure = "`megarl replay` on the run's folder shows why each row was masked"
    return Finding("FAILED", "updates", f"no row trained in step {step['step']}: {counts}", cure)


def judge_engine(batches: Sequence[Batch], steps: Sequence[Mapping[str, float]]) -> Finding:
    """Over the rows that were sampled with the weights that scored them."""
    gaps = {}
    for batch, step in zip(batches, steps, strict=True):
        fresh = batch.select(batch.weight_version == step["rollout/weight_version"])
        if "old_logprobs" in fresh:
            differences = (fresh.logprobs.values - fresh.old_logprobs.values).abs()
            if differences.isfinite().any():
                gaps[step["step"]] = float(differences.nanmean())
    if not gaps:
        return Finding("skipped", "engine against trainer", "no row has log-probs of both")
    detail = "log-probs differ by " + ", ".join(f"{gap:.1e} in step {step}" for step, gap in gaps.items())
    return _within_rounding("engine against trainer", max(gaps.values()), detail)


@torch.no_grad()
def judge_trainer(subject: str, batch: Batch, reference: Any, temperature: float) -> Finding:
    """`reference` is transformers' model, with the weights that the batch's step began with."""
    scored = list(batch.old_logprobs.rows()) if "old_logprobs" in batch else []
    rows = [row for row, logprobs in enumerate(scored) if logprobs.isfinite().any()]
    if not rows:
        return Finding("skipped", subject, "the trainer scored no row")
    prompts, responses = batch.prompt_ids.tolist(), batch.response_ids.tolist()
    differences = []
    for row in rows[:: -(-len(rows) // _COMPARED_ROWS)]:
        tokens, response = torch.tensor([prompts[row] + responses[row][:-1]]), responses[row]
        logits = reference(tokens, logits_to_keep=len(response)).logits[0] / temperature
        expected = logits.log_softmax(-1)[range(len(response)), response]
        differences.append((expected - scored[row]).abs()[~scored[row].isnan()])
    gaps = torch.cat(differences)
    detail = f"the log-probs of {len(gaps)} tokens differ by at most {gaps.max():.1e}"
    return _within_rounding(subject, float(gaps.max()), detail)


def _within_rounding(subject: str, gap: float, detail: str) -> Finding:
    cure = (
        f"more than {_MAX_GAP:g} is no rounding: the two do not compute the same model, so do not train yet"
    )
    return Finding.of(gap < _MAX_GAP, subject, detail, cure)
