"""The top of the page: is it learning, what was masked and why, which arm is ahead, and a table of runs."""

import math
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from megarl.analysis.report.arms import Arm
from megarl.analysis.report.chart_data import Chart
from megarl.analysis.report.intervals import Difference, difference_of_means
from megarl.analysis.report.run_summary import RunSummary
from megarl.analysis.report.sections import score_names

_MIN_WINDOW = 3  # steps at each end of a run, below which no trend is stated
_HIGH_SHARE_MASKED = 0.25
_CAUSES = {
    "prompt": "the prompt is too long, or has weight 0",
    "env": "the reward or environment flagged them",
    "truncated": "they reached a length limit",
    "out_of_turns": "they ran out of turns",
    "reward_error": "their grading failed",
    "mismatch": "engine and trainer log-probs differ",
}

type Tone = Literal["good", "bad", "neutral"]


@dataclass(frozen=True)
class Answer:
    question: str
    headline: str
    tone: Tone
    details: list[str]


@dataclass(frozen=True)
class Progress:
    """A score at the start and now. `tone` is neutral unless the change is clear."""

    first: float | None  # None if the score was measured only once
    last: float
    tone: Tone = "neutral"
    best: float | None = None  # set if the score has clearly fallen back from this


@dataclass(frozen=True)
class TableRow:
    """A run, or an arm: then scores are means over its runs, and counts are sums."""

    name: str
    steps: int
    training: Progress | None
    validation: Progress | None
    samples: int
    masked: int
    reasons: dict[str, int]  # the most frequent first
    difference: Difference | None = None  # from the baseline
    difference_tone: Tone = "neutral"
    runs: list["TableRow"] = field(default_factory=list)  # of an arm that has several


@dataclass(frozen=True)
class Overview:
    answers: list[Answer]
    rows: list[TableRow]
    training_score: str
    validation_score: str
    baseline: str


def make_overview(arms: list[Arm], charts: list[Chart], baseline: str) -> Overview:
    logged = {name for arm in arms for run in arm.runs.values() for step in run.metrics for name in step}
    scores = score_names(logged)
    comparisons = [chart for chart in charts if chart.kind == "intervals"]
    # Samples allow a better comparison than logged means, and come last. But they may cover fewer arms.
    comparison = max(reversed(comparisons), key=lambda chart: len(chart.series), default=None)
    differences = {
        series.arm: Difference(series.value[0], series.low[0], series.high[0])  # the first is of all prompts
        for series in (comparison.series if comparison else [])
        if series.low and series.high
    }
    rows = []
    for arm in arms:
        runs = [_table_row(name, [run], scores) for name, run in arm.runs.items()]
        row = _table_row(arm.name, list(arm.runs.values()), scores)
        if comparison and (difference := differences.get(arm.name)):
            row = replace(
                row, difference=difference, difference_tone=_tone(difference, _sign(comparison.name))
            )
        rows.append(replace(row, runs=runs if len(runs) > 1 else []))
    answers = [_is_it_learning(rows, *scores, _has_retired_prompts(arms)), _what_was_masked(rows)]
    if len(rows) > 1:
        answers.append(_which_is_ahead(rows, comparison, baseline))
    return Overview(answers, rows, *scores, baseline)


def _table_row(name: str, runs: list[RunSummary], scores: tuple[str, str]) -> TableRow:
    steps = [step for run in runs for step in run.metrics]
    training, validation = (_means_by_step(steps, score) for score in scores)
    totals = Counter[str]()
    for step in steps:
        totals.update({name: round(count) for name, count in step.items() if name.startswith("mask/")})
    reasons = {
        "env" if match[1] == "mask_sample" else match[1]: count
        for metric, count in totals.most_common()
        if count and (match := re.fullmatch(r"mask/num_(.+)_filtered", metric))
    }
    return TableRow(
        name,
        steps=int(max((step["step"] for step in steps), default=0)),
        training=_trend(training, _sign(scores[0])) if training else None,
        validation=_ends(validation) if validation else None,
        samples=totals["mask/num_samples"],
        masked=totals["mask/num_samples"] - totals["mask/num_valid_samples"],
        reasons=reasons,
    )


def _means_by_step(steps: list[dict[str, float]], metric: str) -> list[float]:
    by_step = defaultdict(list)
    for step in steps:
        if metric in step:
            by_step[step["step"]].append(step[metric])
    return [statistics.fmean(by_step[step]) for step in sorted(by_step)]


def _ends(values: list[float]) -> Progress:
    return Progress(values[0] if len(values) > 1 else None, values[-1])


def _trend(values: list[float], sign: int) -> Progress:
    """Compares the last tenth of the steps with the first and the best, by Welch's interval over steps."""
    if len(values) < 2 * _MIN_WINDOW:
        return _ends(values)
    size = max(_MIN_WINDOW, math.ceil(len(values) / 10))
    column = np.array([values]).T
    earlier = [column[start : start + size] for start in range(0, len(values) - 2 * size + 1, size)]
    first, best, last = earlier[0], max(earlier, key=lambda window: sign * window.mean()), column[-size:]
    progress = Progress(
        float(first.mean()), float(last.mean()), _tone(difference_of_means(last, first), sign)
    )
    # The best of many windows is partly luck, so a fall from it must be twice the interval's margin.
    fall = difference_of_means(sign * best, sign * last)
    if best is not first and fall.low is not None and fall.low > max(0, fall.value / 2):
        return replace(progress, tone="bad", best=float(best.mean()))
    return progress


def _tone(difference: Difference, sign: int) -> Tone:
    if difference.low is None or difference.high is None or difference.low <= 0 <= difference.high:
        return "neutral"
    return "good" if sign * difference.value > 0 else "bad"


def _sign(score: str) -> int:
    """Returns 1 if a higher score is better, and -1 if a lower one is."""
    return -1 if score.endswith(("loss", "_kl")) else 1


def _has_retired_prompts(arms: list[Arm]) -> bool:
    runs = [run for arm in arms for run in arm.runs.values()]
    return any(step.get("data/retired_prompts") for run in runs for step in run.metrics)


def _is_it_learning(
    rows: list[TableRow], training_score: str, validation_score: str, has_retired: bool
) -> Answer:
    trends = [row.training for row in rows if row.training]
    validations = [row.validation for row in rows if row.validation]
    tones = {trend.tone for trend in trends}
    tone: Tone = "bad" if "bad" in tones else "good" if "good" in tones else "neutral"
    details = [
        _describe_change(score, scores)
        for score, scores in ((training_score, trends), (validation_score, validations))
        if scores
    ]
    changes = [one.last - one.first for one in validations if one.first is not None]
    if not validations:
        details.append("No validation score was logged.")
    elif worsened := sum(_sign(validation_score) * change < 0 for change in changes):
        where = f" in {worsened} of {len(rows)} arms" if len(rows) > 1 else ""
        details.append(f"Validation is worse than at the start{where}.")
        tone = "neutral" if tone == "good" else tone
    if has_retired:
        details.append("Solved prompts were retired, which lowers the training reward.")
    return Answer("Is it learning?", _describe_trends(rows, training_score), tone, details)


def _describe_change(score: str, by_arm: list[Progress]) -> str:
    ends = [(one.first, one.last) for one in by_arm if one.first is not None]
    ending = " on average." if len(by_arm) > 1 else "."
    if not ends:
        return f"{score} was measured once, at {statistics.fmean(one.last for one in by_arm):.3f}{ending}"
    first, last = np.mean(ends, axis=0)
    return f"{score} went from {first:.3f} to {last:.3f}{ending}"


def _describe_trends(rows: list[TableRow], score: str) -> str:
    subject = {"actor/loss": "The loss", "actor/teacher_kl": "The KL to the teacher"}.get(score, "Reward")
    better, worse = ("rose", "fell") if _sign(score) > 0 else ("fell", "rose")
    verbs = Counter(
        f"{better}, then {worse}" if trend.best is not None else better if trend.tone == "good" else worse
        for row in rows
        if (trend := row.training) and trend.tone != "neutral"
    )
    if not verbs:
        is_early = not score or max(row.steps for row in rows) < 2 * _MIN_WINDOW
        return "Too early to tell" if is_early else f"{subject} shows no clear change"
    if len(rows) == 1:
        return f"{subject} {next(iter(verbs))}"
    return f"{subject} {' and '.join(f'{verb} in {n}' for verb, n in verbs.items())} of {len(rows)} arms"


def _what_was_masked(rows: list[TableRow]) -> Answer:
    question = "What was masked, and why?"
    masked, samples = sum(row.masked for row in rows), sum(row.samples for row in rows)
    if not masked:
        return Answer(question, "Nothing", "neutral", [f"{samples:,} samples have trained."])
    reasons = sum((Counter(row.reasons) for row in rows), Counter[str]())
    details = [
        f"{count:,} {reason}: {_CAUSES.get(reason, 'a rule of your own')}."
        for reason, count in reasons.most_common(3)
    ]
    shares = {row.name: row.masked / row.samples for row in rows if row.samples}
    most = max(shares, key=lambda name: shares[name])
    if len(rows) > 1:
        details.append(f"The largest share is in {most}: {shares[most]:.1%}.")
    tone: Tone = "bad" if shares[most] > _HIGH_SHARE_MASKED else "neutral"
    return Answer(question, f"{masked:,} of {samples:,} samples", tone, details)


def _which_is_ahead(rows: list[TableRow], comparison: Chart | None, baseline: str) -> Answer:
    question = "Which arm is ahead?"
    differences = {row.name: row.difference for row in rows if row.difference}
    if not comparison or not differences:
        reason = "No arm shares a validation with the baseline. The table has their training scores."
        return Answer(question, "Not known", "neutral", [reason])
    sign = _sign(comparison.name)
    rival = max(differences, key=lambda name: sign * differences[name].value)
    best = differences[rival]
    tone: Tone = "good"
    if _tone(best, sign) == "good":
        headline = f"{rival} beats the baseline"
    elif all(_tone(difference, sign) == "bad" for difference in differences.values()):
        headline = f"{baseline}, the baseline"
    else:
        headline, tone = "None is clearly ahead", "neutral"
    interval = "" if best.low is None else f" [{best.low:+.3f}, {best.high:+.3f}]"
    return Answer(
        question, headline, tone, [f"{rival}: {best.value:+.3f}{interval}.", f"That is {comparison.note}."]
    )
