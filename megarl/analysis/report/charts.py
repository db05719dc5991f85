"""The report's charts, in their order."""

import fnmatch
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from megarl.analysis.mask_statistics import Level, level_names
from megarl.analysis.report.arms import Arm, levels_of
from megarl.analysis.report.chart_data import Chart, Mark, Series, over_seeds
from megarl.analysis.report.validation_charts import validation_charts
from megarl.errors import InputError, suggest

_LENGTH_BINS = 32
# The metrics that get a chart: those that say how well it goes, and those that say why.
_OUTCOMES = (
    r"reward/mean",
    r"reward/.+",
    r"val/(.+/)?(reward/.+|pass@\d+|truncated_fraction|looping_fraction|loss)",
    r"task/[^/]+/(val/)?(reward/.+|loss)",
)
_CAUSES = (
    r"rollout/truncated_fraction",
    r"rollout/looping_fraction",
    r"rollout/cut_turn_fraction",
    r"rollout/response_length",
    r"mask/num_valid_samples",
    r"mask/num_\w+_filtered",
    r"task/[^/]+/(rollout/(truncated_fraction|looping_fraction|cut_turn_fraction|response_length))",
    r"task/[^/]+/mask/num_(valid_samples|\w+_filtered)",
    r"advantage/num_groups_without_signal",
    r"actor/entropy",
    r"actor/(teacher_)?kl",
    r"rollout/logprob_gap",
    r"actor/grad_norm",
    r"critic/explained_variance",
)
_HIDDEN = {
    "share masked": ("masked", "samples"),
    "groups without signal": ("groups_without_signal", "groups"),
    "tokens generated for nothing": ("wasted_tokens", "tokens"),
}


def make_charts(arms: list[Arm], only: Sequence[str], baseline: str | None) -> list[Chart]:
    """`only` may also name any metric that was logged."""
    runs = [run for arm in arms for run in arm.runs.values()]
    steps = [step for run in runs for step in run.metrics]
    logged = {name for step in steps for name, value in step.items() if _is_number(value)} - {"step"}
    never = {name for name in logged if name.endswith(("_filtered", "looping_fraction", "cut_turn_fraction"))}
    never -= {name for step in steps for name in never if step.get(name)}
    outcomes = _OUTCOMES if "reward/mean" in logged else ("actor/loss", *_OUTCOMES)

    def metric_charts(patterns: Sequence[str]) -> list[Chart]:
        names = (
            name for pattern in patterns for name in sorted(logged - never) if re.fullmatch(pattern, name)
        )
        return [_metric_chart(name, arms) for name in dict.fromkeys(names)]

    levels = level_names(levels_of(runs))
    charts = [
        *metric_charts(outcomes),
        *validation_charts(arms, levels, baseline),
        *_hidden_charts(arms, levels),
        _length_chart(arms),
        *metric_charts(_CAUSES),
        _phase_chart(arms),
    ]
    by_name = {chart.name: chart for chart in charts if chart.series}
    if not only:
        return list(by_name.values())
    names = _pick(only, list(by_name), sorted(logged - by_name.keys()))
    return [by_name.get(name) or _metric_chart(name, arms) for name in names]


def _pick(patterns: Sequence[str], charts: list[str], other_metrics: list[str]) -> list[str]:
    known, picked = charts + other_metrics, []
    for pattern in patterns:
        names = [pattern] if pattern in known else fnmatch.filter(known, pattern)
        if not names:
            hint = suggest(pattern, known) or f". The charts are: {'; '.join(charts)}"
            raise InputError(f"--chart: no chart or metric is named {pattern}{hint}")
        picked += names
    return list(dict.fromkeys(picked))


def _metric_chart(name: str, arms: list[Arm]) -> Chart:
    series = []
    for arm in arms:
        by_step = defaultdict(list)
        for step in (step for run in arm.runs.values() for step in run.metrics):
            if _is_number(step.get(name)):
                by_step[step["step"]].append(step[name])
        if by_step:
            series.append(over_seeds(arm.name, dict(sorted(by_step.items()))))
    marks = [Mark(arm.name, first - 0.5, text) for arm in arms for first, text in arm.changes.items()]
    return Chart(name, "lines", "step", series, marks)


def _hidden_charts(arms: list[Arm], levels: dict[Level, str]) -> Iterator[Chart]:
    summaries = {arm.name: [run.hidden.summary(levels) for run in arm.runs.values()] for arm in arms}
    tasks = sorted({task for own in summaries.values() for summary in own for task in summary["task"]})
    for kind, names in (("difficulty", list(levels.values())), ("task", tasks)):
        for title, (part, whole) in _HIDDEN.items():
            series = []
            for arm, own in summaries.items():
                counts = {name: [run[kind][name] for run in own if name in run[kind]] for name in names}
                shares = {name: [c[part] / c[whole] for c in counts[name] if c[whole]] for name in names}
                if any(shares.values()):
                    series.append(over_seeds(arm, shares))
            yield Chart(f"{title}, by {kind}", "bars", kind, series)


def _length_chart(arms: list[Arm]) -> Chart:
    series: list[Series] = []
    marks: list[Mark] = []
    for arm in arms:
        configs = arm.history.configs if arm.history else []
        caps = sorted({own.rollout.max_new_tokens for c in configs for own in c.task_configs.values()})
        series += _histograms(arm, caps)
        marks += [Mark(arm.name, cap, "cap") for cap in caps]
    return Chart("response lengths", "lines", "tokens", series, marks, "first steps dotted, last solid")


def _histograms(arm: Arm, caps: list[int]) -> Iterator[Series]:
    """The shares of response lengths in the first and in the last tenth of the steps."""
    ends = {"first": Counter[int](), "last": Counter[int]()}
    for run in arm.runs.values():
        tenth = math.ceil(len(run.lengths) / 10)
        for end, steps in (("first", run.lengths[:tenth]), ("last", run.lengths[-tenth:])):
            for counts in steps:
                ends[end].update(counts)
    longest = max([1, *caps, *ends["first"], *ends["last"]])
    width = math.ceil(longest / _LENGTH_BINS)
    tops = sorted(range(longest, 0, -width))  # so that the last bin ends at the cap
    for end, counts in ends.items():
        if counts:
            shares = [
                sum(counts[n] for n in range(top - width + 1, top + 1)) / counts.total() for top in tops
            ]
            seeds = [len(arm.runs)] * len(tops)
            yield Series(arm.name, tops, shares, seeds, part=f"{end} steps", dotted=end == "first")


def _phase_chart(arms: list[Arm]) -> Chart:
    series = []
    for arm in arms:
        seconds = defaultdict(list)
        for run in arm.runs.values():
            steps = [step for step in run.metrics if "time/step" in step]
            phases = dict.fromkeys(name for step in steps for name in step if name.startswith("time/"))
            for name in [name for name in phases if name not in ("time/step", "time/validation")]:
                seconds[name.removeprefix("time/")].append(sum(s.get(name) or 0 for s in steps) / len(steps))
        if seconds:
            series.append(over_seeds(arm.name, seconds))
    return Chart("seconds a step, by phase", "bars", "phase", series)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
