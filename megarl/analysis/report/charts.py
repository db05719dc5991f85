"""Chooses the report's charts and their order, and computes those that are about training."""

import fnmatch
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from megarl.analysis.mask_statistics import SHARES, DifficultyLevel, level_names
from megarl.analysis.report.arms import Arm, difficulty_levels
from megarl.analysis.report.chart_data import Chart, Series, VerticalLine, mean_over_seeds
from megarl.analysis.report.validation_charts import validation_charts
from megarl.errors import InputError, suggest

_LENGTH_BINS = 32
# Patterns for the metrics that get a chart by default. These come first, and show how well a run is doing.
_OUTCOME_METRICS = (
    r"reward/mean",
    r"reward/.+",
    r"val/(.+/)?(reward/.+|pass@\d+|(truncated|looping|out_of_turns)_fraction|loss)",
    r"task/[^/]+/(val/)?(reward/.+|loss)",
)
# These come last, and help to explain why.
_DIAGNOSTIC_METRICS = (
    r"rollout/truncated_fraction",
    r"rollout/looping_fraction",
    r"rollout/cut_turn_fraction",
    r"rollout/out_of_turns_fraction",
    r"rollout/response_length",
    r"rollout/turns",
    r"rollout/(tool|broken)_calls",
    r"mask/num_valid_samples",
    r"mask/num_\w+_filtered",
    r"task/[^/]+/rollout/((truncated|looping|cut_turn|out_of_turns)_fraction|response_length)",
    r"task/[^/]+/rollout/(turns|(tool|broken)_calls)",
    r"task/[^/]+/mask/num_(valid_samples|\w+_filtered)",
    r"advantage/num_groups_without_signal",
    r"actor/entropy",
    r"actor/(teacher_)?kl",
    r"rollout/logprob_gap",
    r"actor/grad_norm",
    r"critic/explained_variance",
)
# A metric whose name ends like this gets no chart by default if it is 0 at every step.
_OMITTED_IF_ZERO = (
    "_filtered",
    "looping_fraction",
    "cut_turn_fraction",
    "out_of_turns_fraction",
    "rollout/tool_calls",
    "rollout/broken_calls",
)


def make_charts(arms: list[Arm], only: Sequence[str], baseline: str | None) -> list[Chart]:
    """Returns the default charts, or those that `only` picks. It may also pick any logged metric."""
    runs = [run for arm in arms for run in arm.runs.values()]
    steps = [step for run in runs for step in run.metrics]
    logged = {name for step in steps for name, value in step.items() if _is_number(value)} - {"step"}
    worth_drawing = sorted(
        name
        for name in logged
        if not name.endswith(_OMITTED_IF_ZERO) or any(step.get(name) for step in steps)
    )
    # Without rewards, as in supervised fine-tuning, the loss shows how well a run is doing.
    outcomes = _OUTCOME_METRICS if "reward/mean" in logged else ("actor/loss", *_OUTCOME_METRICS)

    def metric_charts(patterns: Sequence[str]) -> list[Chart]:
        names = (name for pattern in patterns for name in worth_drawing if re.fullmatch(pattern, name))
        return [_metric_chart(name, arms) for name in dict.fromkeys(names)]

    levels = level_names(difficulty_levels(runs))
    charts = [
        *metric_charts(outcomes),
        *validation_charts(arms, levels, baseline),
        *_mask_charts(arms, levels),
        _length_chart(arms),
        *metric_charts(_DIAGNOSTIC_METRICS),
        _timing_chart(arms),
    ]
    by_name = {chart.name: chart for chart in charts if chart.series}
    if not only:
        return list(by_name.values())
    names = _pick_names(only, list(by_name), sorted(logged - by_name.keys()))
    return [by_name.get(name) or _metric_chart(name, arms) for name in names]


def _pick_names(patterns: Sequence[str], charts: list[str], other_metrics: list[str]) -> list[str]:
    known = charts + other_metrics
    picked = []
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
        for run in arm.runs.values():
            for step in run.metrics:
                if _is_number(step.get(name)):
                    by_step[step["step"]].append(step[name])
        if by_step:
            series.append(mean_over_seeds(arm.name, dict(sorted(by_step.items()))))
    changes = [
        VerticalLine(arm.name, step - 0.5, text) for arm in arms for step, text in arm.setting_changes.items()
    ]
    return Chart(name, "lines", "step", series, changes)


def _mask_charts(arms: list[Arm], levels: dict[DifficultyLevel, str]) -> Iterator[Chart]:
    """Yields a bar chart for each share in `SHARES`, by difficulty and by task."""
    summaries = {arm.name: [run.mask_statistics.summary(levels) for run in arm.runs.values()] for arm in arms}
    tasks = sorted({task for seeds in summaries.values() for seed in seeds for task in seed["task"]})
    for breakdown, categories in (("difficulty", list(levels.values())), ("task", tasks)):
        for title, (part, whole) in SHARES.items():
            series = []
            for arm, seeds in summaries.items():
                shares = {}
                for category in categories:
                    counts = [seed[breakdown][category] for seed in seeds if category in seed[breakdown]]
                    shares[category] = [count[part] / count[whole] for count in counts if count[whole]]
                if any(shares.values()):
                    series.append(mean_over_seeds(arm, shares))
            yield Chart(f"{title}, by {breakdown}", "bars", breakdown, series)


def _length_chart(arms: list[Arm]) -> Chart:
    series: list[Series] = []
    cap_lines: list[VerticalLine] = []
    for arm in arms:
        configs = arm.history.configs if arm.history else []
        task_configs = [task_config for config in configs for task_config in config.task_configs.values()]
        caps = sorted({config.rollout.max_new_tokens for config in task_configs})
        series += _length_histograms(arm, caps)
        cap_lines += [VerticalLine(arm.name, cap, "length cap") for cap in caps]
    note = "share of responses in the first (dotted) and last (solid) tenth of the steps"
    return Chart("response lengths", "lines", "tokens", series, cap_lines, note)


def _length_histograms(arm: Arm, caps: list[int]) -> Iterator[Series]:
    """Yields the distribution of response lengths in the first and in the last tenth of the steps."""
    first, last = Counter[int](), Counter[int]()
    for run in arm.runs.values():
        tenth = math.ceil(len(run.length_counts) / 10)
        for counts in run.length_counts[:tenth]:
            first.update(counts)
        for counts in run.length_counts[-tenth:]:
            last.update(counts)
    longest = max([1, *caps, *first, *last])
    width = math.ceil(longest / _LENGTH_BINS)
    bin_ends = sorted(range(longest, 0, -width))  # counted from the top, so that the last bin ends at the cap
    for part, counts in (("first steps", first), ("last steps", last)):
        if counts:
            in_bins = [sum(counts[n] for n in range(end - width + 1, end + 1)) for end in bin_ends]
            shares = [count / counts.total() for count in in_bins]
            seeds = [len(arm.runs)] * len(bin_ends)
            yield Series(arm.name, bin_ends, shares, seeds, part=part, dotted=counts is first)


def _timing_chart(arms: list[Arm]) -> Chart:
    series = []
    for arm in arms:
        seconds_by_phase = defaultdict(list)
        for run in arm.runs.values():
            steps = [step for step in run.metrics if "time/step" in step]
            for name in dict.fromkeys(name for step in steps for name in step):
                if name.startswith("time/") and name not in ("time/step", "time/validation"):
                    mean = sum(step.get(name) or 0 for step in steps) / len(steps)
                    seconds_by_phase[name.removeprefix("time/")].append(mean)
        if seconds_by_phase:
            series.append(mean_over_seeds(arm.name, seconds_by_phase))
    return Chart("seconds per step, by phase", "bars", "phase", series)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
