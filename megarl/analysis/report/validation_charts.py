"""The charts about each arm's latest validation.

They show its accuracy under every lower length cap, its accuracy on subsets of the prompts, and its
difference from the baseline arm. If the rewards do not say what is right, they show the reward instead.
"""

import logging
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megarl.analysis.mask_statistics import DifficultyLevel
from megarl.analysis.report.arms import Arm
from megarl.analysis.report.chart_data import Chart, Series, mean_over_seeds
from megarl.analysis.report.intervals import difference_of_means
from megarl.analysis.report.sections import VALIDATION_SCORES
from megarl.analysis.samples import PromptId, SampleSummary, with_failures_wrong

log = logging.getLogger(__name__)

_ALL_PROMPTS = "all"
_MAX_ARMS_IN_NOTE = 2  # more are not named one by one

type _PromptScores = dict[PromptId, float]  # one seed's mean score on each prompt
type _Subsets = dict[str, set[PromptId]]  # by their label


@dataclass(frozen=True)
class _ArmValidation:
    """An arm's latest validation, with the samples of each seed that has reached it."""

    step: int
    seeds: list[list[SampleSummary]]


def validation_charts(arms: list[Arm], levels: dict[DifficultyLevel, str], baseline: str) -> Iterator[Chart]:
    validations = {arm.name: validation for arm in arms if (validation := _latest_validation(arm))}
    if len(validations) < len(arms):
        yield from _logged_difference_chart(arms, baseline)
    if not validations:
        return
    samples = [sample for validation in validations.values() for seed in validation.seeds for sample in seed]
    has_accuracy = any(math.isfinite(sample.correct) for sample in samples)
    measure = "accuracy" if has_accuracy else "reward"
    when = _describe_steps(validations)

    if has_accuracy:
        curves = [_accuracy_by_cap(arm, validation) for arm, validation in validations.items()]
        curves = [curve for curve in curves if curve.x]
        note = f"longer responses count as wrong; {when}"
        yield Chart("accuracy by cap", "stairs", "length cap, in tokens", curves, note=note)

    scores = {
        arm: [_prompt_scores(seed, has_accuracy) for seed in validation.seeds]
        for arm, validation in validations.items()
    }
    subsets = _prompt_subsets(samples, levels)
    if len(subsets) > 1:
        bars = [_score_by_subset(arm, seeds, subsets) for arm, seeds in scores.items()]
        yield Chart(
            f"{measure} by subset of prompts", "bars", "prompts", bars, note=when, order=list(subsets)
        )
    if baseline in scores and len(scores) > 1:
        yield _difference_chart(scores, baseline, subsets, measure, when)


def _latest_validation(arm: Arm) -> _ArmValidation | None:
    seeds = [run.last_validation for run in arm.runs.values() if run.last_validation]
    if not seeds:
        return None
    step = max(samples[0].step for samples in seeds)
    return _ArmValidation(
        step, [with_failures_wrong(samples) for samples in seeds if samples[0].step == step]
    )


def _describe_steps(validations: dict[str, _ArmValidation]) -> str:
    steps = {validation.step for validation in validations.values()}
    if len(steps) == 1:
        return f"at step {steps.pop()}"
    if len(validations) > _MAX_ARMS_IN_NOTE:
        return f"each arm at its own latest step, from {min(steps)} to {max(steps)}"
    return ", ".join(f"{arm} at step {validation.step}" for arm, validation in validations.items())


def _accuracy_by_cap(arm: str, validation: _ArmValidation) -> Series:
    """Returns the accuracy at each length cap, where a response that is longer counts as wrong."""
    seeds = [[sample for sample in seed if math.isfinite(sample.correct)] for seed in validation.seeds]
    longest = max((sample.length for seed in seeds for sample in seed), default=0)
    curves = []
    for seed in filter(None, seeds):
        lengths = [sample.length for sample in seed]
        counts = Counter(sample.prompt_id for sample in seed)  # a prompt counts once, however often sampled
        shares = [sample.correct / counts[sample.prompt_id] for sample in seed]
        right_by_length = np.bincount(lengths, shares, minlength=longest + 1)
        curves.append((right_by_length.cumsum() / len(counts)).tolist())
    return mean_over_seeds(arm, {cap: [curve[cap] for curve in curves] for cap in range(1, longest + 1)})


def _prompt_scores(samples: list[SampleSummary], has_accuracy: bool) -> _PromptScores:
    by_prompt = defaultdict(list)
    for sample in samples:
        score = sample.correct if has_accuracy else sample.reward
        if math.isfinite(score):
            by_prompt[sample.prompt_id].append(score)
    return {prompt: statistics.fmean(scores) for prompt, scores in by_prompt.items()}


def _prompt_subsets(samples: list[SampleSummary], levels: dict[DifficultyLevel, str]) -> _Subsets:
    """Returns all prompts, those of each difficulty that the data state, and those of each task."""
    by_level: _Subsets = {name: set() for name in levels.values()}
    by_task = defaultdict(set)
    for sample in samples:
        if sample.difficulty is not None:
            by_level[levels[sample.difficulty]].add(sample.prompt_id)
        if sample.task:
            by_task[sample.task].add(sample.prompt_id)
    return (
        {_ALL_PROMPTS: {sample.prompt_id for sample in samples}}
        | {f"difficulty {name}": prompts for name, prompts in by_level.items() if prompts}
        | {f"task {task}": by_task[task] for task in sorted(by_task)}
    )


def _score_by_subset(arm: str, seeds: list[_PromptScores], subsets: _Subsets) -> Series:
    means = {}
    for label, prompts in subsets.items():
        by_seed = [[seed[prompt] for prompt in sorted(prompts & seed.keys())] for seed in seeds]
        means[label] = [statistics.fmean(scores) for scores in by_seed if scores]
    return mean_over_seeds(arm, means)


def _difference_chart(
    scores: dict[str, list[_PromptScores]], baseline: str, subsets: _Subsets, measure: str, when: str
) -> Chart:
    note = f"{measure} minus the baseline's ({baseline}), with 95% confidence intervals; {when}"
    arms_with_one_seed = [arm for arm, seeds in scores.items() if len(seeds) == 1]
    if arms_with_one_seed:
        count = len(arms_with_one_seed)
        names = f"{count} arms" if count > _MAX_ARMS_IN_NOTE else " and ".join(arms_with_one_seed)
        caveat = f"{names} had one seed, so the intervals ignore the variation between seeds"
        log.warning("%s", caveat)
        note += f"; {caveat}"
    series = [
        _difference_by_subset(arm, seeds, scores[baseline], subsets)
        for arm, seeds in scores.items()
        if arm != baseline
    ]
    series = [intervals for intervals in series if intervals.x]
    return Chart(f"difference in {measure}", "intervals", "prompts", series, note=note, order=list(subsets))


def _difference_by_subset(
    arm: str, seeds: list[_PromptScores], baseline_seeds: list[_PromptScores], subsets: _Subsets
) -> Series:
    """Compares two arms on the prompts for which every seed of both has a score."""
    labels, differences = [], []
    prompt_counts: list[int | None] = []
    for label, subset in subsets.items():
        prompts = sorted(subset.intersection(*seeds, *baseline_seeds))
        if prompts:
            arm_scores = np.array([[seed[prompt] for prompt in prompts] for seed in seeds])
            baseline_scores = np.array([[seed[prompt] for prompt in prompts] for seed in baseline_seeds])
            labels.append(label)
            differences.append(difference_of_means(arm_scores, baseline_scores))
            prompt_counts.append(len(prompts))
    return Series(
        arm,
        x=labels,
        value=[difference.value for difference in differences],
        seeds=[len(seeds)] * len(labels),
        low=[difference.low for difference in differences],
        high=[difference.high for difference in differences],
        prompts=prompt_counts,
    )


def _logged_difference_chart(arms: list[Arm], baseline: str) -> Iterator[Chart]:
    """Compares arms by a logged metric, for runs that stored no validation samples."""
    for metric in VALIDATION_SCORES:
        values = {arm.name: _last_logged_values(arm, metric) for arm in arms}
        values = {arm: by_seed for arm, by_seed in values.items() if len(by_seed)}
        if baseline not in values or len(values) < 2:
            continue
        baseline_values = values.pop(baseline)
        series = []
        for arm, by_seed in values.items():
            result = difference_of_means(by_seed, baseline_values)
            series.append(
                Series(
                    arm, [_ALL_PROMPTS], [result.value], [len(by_seed)], low=[result.low], high=[result.high]
                )
            )
        note = f"{metric} minus the baseline's ({baseline}), with 95% confidence intervals over seeds only"
        yield Chart(f"difference in {metric}", "intervals", "prompts", series, note=note)
        return


def _last_logged_values(arm: Arm, metric: str) -> np.ndarray:
    """Returns the metric of each seed that has reached the arm's latest validation: `[seeds, 1]`."""
    steps = [step for run in arm.runs.values() for step in run.metrics if metric in step]
    latest = max((step["step"] for step in steps), default=0)
    return np.array([[step[metric]] for step in steps if step["step"] == latest])
