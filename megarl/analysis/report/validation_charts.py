"""What each arm's last validation says: at every shorter cap, by difficulty, and against a baseline."""

import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megarl.analysis.mask_statistics import Level
from megarl.analysis.report.arms import Arm
from megarl.analysis.report.chart_data import Chart, Series, over_seeds
from megarl.analysis.report.intervals import difference
from megarl.analysis.samples import Sample, with_failures_wrong
from megarl.errors import InputError, suggest

log = logging.getLogger(__name__)

_ALL = "all"
_LOGGED_SCORES = ("val/reward/accuracy", "val/reward/acc", "val/reward/mean", "val/loss")

type _Prompt = tuple[str, str, int]
type _Scores = dict[_Prompt, float]  # of one seed, each prompt's mean


@dataclass(frozen=True)
class _Validated:
    """An arm's seeds that have reached its latest validation."""

    step: int
    seeds: list[list[Sample]]


def validation_charts(arms: list[Arm], levels: dict[Level, str], baseline: str | None) -> Iterator[Chart]:
    baseline = _baseline(arms, baseline)
    validated = {arm.name: own for arm in arms if (own := _latest(arm))}
    if len(validated) < len(arms):
        yield from _logged_differences(arms, baseline)
    if not validated:
        return
    samples = [sample for own in validated.values() for seed in own.seeds for sample in seed]
    has_accuracy = any(math.isfinite(sample.passed) for sample in samples)
    measure, steps = "accuracy" if has_accuracy else "reward", {own.step for own in validated.values()}
    note = (
        f"at step {min(steps)}"
        if len(steps) == 1
        else ", ".join(f"{a} at step {v.step}" for a, v in validated.items())
    )
    if has_accuracy:
        series = [_accuracy_by_cap(arm, own) for arm, own in validated.items()]
        yield Chart(
            "accuracy by cap", "stairs", "cap, in tokens", [own for own in series if own.x], note=note
        )

    scores = {arm: [_scores(seed, has_accuracy) for seed in own.seeds] for arm, own in validated.items()}
    subsets = _subsets(samples, levels)
    if len(subsets) > 1:
        series = [_by_subset(arm, seeds, subsets) for arm, seeds in scores.items()]
        yield Chart(f"{measure} by prompts", "bars", "prompts", series, note=note)
    if baseline in scores and len(scores) > 1:
        if alone := [arm for arm, seeds in scores.items() if len(seeds) == 1]:
            log.warning("%s: with one seed, an interval allows only for other prompts", ", ".join(alone))
        series = [
            _differences(arm, own, scores[baseline], subsets)
            for arm, own in scores.items()
            if arm != baseline
        ]
        note = f"less that of {baseline}, with 95% intervals; {note}"
        if alone:
            note += f"; {', '.join(alone)} had one seed, so the intervals do not allow for other seeds"
        yield Chart(
            f"difference in {measure}", "intervals", "prompts", [own for own in series if own.x], note=note
        )


def _baseline(arms: list[Arm], name: str | None) -> str:
    names = [arm.name for arm in arms]
    if name is None or name in names:
        return name or names[0]
    namesakes = [known for known in names if known.endswith(f"/{name}")]
    if len(namesakes) != 1:
        raise InputError(f"--baseline: {name} is none of {'; '.join(names)}{suggest(name, names)}")
    return namesakes[0]


def _latest(arm: Arm) -> _Validated | None:
    seeds = [run.last_validation for run in arm.runs.values() if run.last_validation]
    if not seeds:
        return None
    step = max(samples[0].step for samples in seeds)
    return _Validated(step, [with_failures_wrong(samples) for samples in seeds if samples[0].step == step])


def _accuracy_by_cap(arm: str, validated: _Validated) -> Series:
    """A response that is longer than a cap counts as wrong under it."""
    graded = [[sample for sample in seed if math.isfinite(sample.passed)] for seed in validated.seeds]
    longest = max((sample.length for seed in graded for sample in seed), default=0)
    curves = []
    for seed in filter(None, graded):
        right = np.bincount([s.length for s in seed], [s.passed for s in seed], minlength=longest + 1)
        curves.append((right.cumsum() / len(seed)).tolist())
    return over_seeds(arm, {cap: [curve[cap] for curve in curves] for cap in range(1, longest + 1)})


def _scores(samples: list[Sample], has_accuracy: bool) -> _Scores:
    by_prompt = defaultdict(list)
    for sample in samples:
        if math.isfinite(score := sample.passed if has_accuracy else sample.reward):
            by_prompt[sample.prompt].append(score)
    return {prompt: statistics.fmean(scores) for prompt, scores in by_prompt.items()}


def _subsets(samples: list[Sample], levels: dict[Level, str]) -> dict[str, set[_Prompt]]:
    """All prompts, those of each stated difficulty, and those of each task."""
    by_level: dict[str, set[_Prompt]] = {name: set() for name in levels.values()}
    by_task = defaultdict(set)
    for sample in samples:
        if sample.difficulty is not None:
            by_level[levels[sample.difficulty]].add(sample.prompt)
        if sample.task:
            by_task[sample.task].add(sample.prompt)
    return (
        {_ALL: {sample.prompt for sample in samples}}
        | {f"difficulty {name}": prompts for name, prompts in by_level.items() if prompts}
        | {f"task {task}": by_task[task] for task in sorted(by_task)}
    )


def _by_subset(arm: str, seeds: list[_Scores], subsets: dict[str, set[_Prompt]]) -> Series:
    def means(prompts: set[_Prompt]) -> list[float]:
        scores = ([seed[prompt] for prompt in sorted(prompts & seed.keys())] for seed in seeds)
        return [statistics.fmean(own) for own in scores if own]

    return over_seeds(arm, {name: means(prompts) for name, prompts in subsets.items()})


def _differences(
    arm: str, seeds: list[_Scores], baseline: list[_Scores], subsets: dict[str, set[_Prompt]]
) -> Series:
    """Over the prompts that every seed of both arms has graded."""
    shared = {name: sorted(own.intersection(*seeds, *baseline)) for name, own in subsets.items()}
    shared = {name: prompts for name, prompts in shared.items() if prompts}
    results = [
        difference(*(np.array([[seed[p] for p in prompts] for seed in side]) for side in (seeds, baseline)))
        for prompts in shared.values()
    ]
    return Series(
        arm,
        list(shared),
        [result.value for result in results],
        [len(seeds)] * len(results),
        low=[result.low for result in results],
        high=[result.high for result in results],
        prompts=[len(prompts) for prompts in shared.values()],
    )


def _logged_differences(arms: list[Arm], baseline: str) -> Iterator[Chart]:
    """For runs that kept no validation samples: over the seeds alone."""
    for metric in _LOGGED_SCORES:
        values = {arm.name: own for arm in arms if len(own := _last_values(arm, metric))}
        if baseline in values and len(values) > 1:
            results = {
                arm: difference(own, values[baseline]) for arm, own in values.items() if arm != baseline
            }
            series = [
                Series(arm, [_ALL], [own.value], [len(values[arm])], low=[own.low], high=[own.high])
                for arm, own in results.items()
            ]
            note = f"less that of {baseline}, with 95% intervals over the seeds alone"
            yield Chart(f"difference in {metric}", "intervals", "prompts", series, note=note)
            return


def _last_values(arm: Arm, metric: str) -> np.ndarray:
    """Of the seeds that have reached the arm's latest validation: `[seeds, 1]`."""
    steps = [step for run in arm.runs.values() for step in run.metrics if metric in step]
    latest = max((step["step"] for step in steps), default=0)
    return np.array([[step[metric]] for step in steps if step["step"] == latest])
