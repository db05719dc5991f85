"""Gathers the report's charts, and computes those that are about training."""

import fnmatch
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from megarl.analysis.mask_statistics import SHARES, DifficultyLevel, level_names
from megarl.analysis.report.arms import Arm, difficulty_levels
from megarl.analysis.report.chart_data import Chart, Series, VerticalLine, mean_over_seeds
from megarl.analysis.report.sections import Section, arrange
from megarl.analysis.report.validation_charts import validation_charts
from megarl.errors import InputError, suggest

_LENGTH_BINS = 32
# A metric whose name ends like this gets no chart by default if it is 0 at every step.
_OMITTED_IF_ZERO = (
    "_filtered",
    "importance_masked_fraction",
    "looping_fraction",
    "cut_turn_fraction",
    "out_of_turns_fraction",
    "tool_calls",
    "broken_calls",
    "num_failed_gradings",
    "non_finite_steps",
    "staleness",
)
_CURRICULUM_METRICS = ("data/retired_prompts", "data/epoch_prompts")


def make_sections(arms: list[Arm], baseline: str) -> list[Section]:
    """Returns the default charts."""
    levels = level_names(difficulty_levels([run for arm in arms for run in arm.runs.values()]))
    computed = [
        *validation_charts(arms, levels, baseline),
        _step_chart("share masked", arms, _share_masked),
        _step_chart("groups without signal", arms, _share_without_signal),
        *_mask_charts(arms, levels),
        _length_chart(arms),
        _timing_chart(arms),
    ]
    by_name = {chart.name: chart for chart in computed if chart.series}
    names = [*by_name, *_metrics_worth_drawing(arms)]
    return arrange(names, lambda name: by_name.get(name) or _metric_chart(name, arms))


def pick_charts(patterns: Sequence[str], charts: list[Chart], arms: list[Arm]) -> list[Chart]:
    """Picks from `charts` by name or pattern. A pattern may also pick any logged metric."""
    by_name = {chart.name: chart for chart in charts}
    names = _pick_names(patterns, list(by_name), sorted(_logged_values(arms).keys() - by_name.keys()))
    return [by_name.get(name) or _metric_chart(name, arms) for name in names]


def _logged_values(arms: list[Arm]) -> dict[str, set[float]]:
    values = defaultdict(set)
    for step in (step for arm in arms for run in arm.runs.values() for step in run.metrics):
        for name in step.keys() - {"step"}:
            values[name].add(step[name])
    return values


def _metrics_worth_drawing(arms: list[Arm]) -> Iterator[str]:
    values = _logged_values(arms)
    retired, visited = (values.get(name, set()) for name in _CURRICULUM_METRICS)
    has_curriculum = any(retired) or len(visited) > 1
    for name in sorted(values):
        if name.endswith(_CURRICULUM_METRICS):
            if has_curriculum:
                yield name
        elif any(values[name]) or not name.endswith(_OMITTED_IF_ZERO):
            yield name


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
    chart = _step_chart(name, arms, lambda step: step.get(name))
    return replace(chart, kind="stairs") if name.endswith(_CURRICULUM_METRICS) else chart


def _step_chart(name: str, arms: list[Arm], value_at: Callable[[dict[str, float]], float | None]) -> Chart:
    series = []
    for arm in arms:
        by_step = defaultdict(list)
        for run in arm.runs.values():
            for step in run.metrics:
                if (value := value_at(step)) is not None:
                    by_step[step["step"]].append(value)
        if by_step:
            series.append(mean_over_seeds(arm.name, dict(sorted(by_step.items()))))
    changes = [
        VerticalLine(arm.name, step - 0.5, text) for arm in arms for step, text in arm.setting_changes.items()
    ]
    return Chart(name, "lines", "step", series, changes)


def _share_masked(step: dict[str, float]) -> float | None:
    samples = step.get("mask/num_samples")
    return 1 - step.get("mask/num_valid_samples", samples) / samples if samples else None


def _share_without_signal(step: dict[str, float]) -> float | None:
    groups = step.get("advantage/num_groups")
    return step.get("advantage/num_groups_without_signal", 0) / groups if groups else None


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
            yield Chart(f"{title}, by {breakdown}", "bars", breakdown, series, order=categories)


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
