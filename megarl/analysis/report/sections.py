"""Decides which charts the report has by default, under which heading, and which of them are open."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from megarl.analysis.report.chart_data import Chart

# The first of these that a run logs is its training score. Supervised fine-tuning has only the last.
_TRAINING_SCORES = ("reward/mean", "actor/teacher_kl", "actor/loss")
VALIDATION_SCORES = ("val/reward/accuracy", "val/reward/acc", "val/reward/mean", "val/loss")
_TASK = r"(task/[^/]+/)?"

# For each heading, the patterns of the charts that are open, and of those that open on demand. A chart goes
# under the first heading that matches it.
_LAYOUT = {
    "Learning": (
        ["{training_score}", "{validation_score}", r"difference in .+"],
        [r"reward/.+", r"rollout/reward_(std|min|max)", r"task/[^/]+/(reward/.+|loss)"],
    ),
    "Masks": (
        [
            r"share masked",
            r"groups without signal",
            r"share masked, by difficulty",
            r"actor/importance_masked_fraction",
        ],
        [r".+, by (difficulty|task)", _TASK + r"mask/num_(valid_samples|\w+_filtered)"],
    ),
    "Curriculum": ([r"data/retired_prompts", r"data/epoch_prompts", r"task/[^/]+/data/\w+_prompts"], []),
    "Validation": (
        [r"\w+ by subset of prompts", r"accuracy by cap", "val/.+/{benchmark_score}"],
        [r"val/.+", r"task/[^/]+/val/.+"],
    ),
    "Length": (
        [r"rollout/response_length", r"rollout/truncated_fraction", r"response lengths"],
        [_TASK + r"rollout/(response_length(_max)?|(truncated|looping)_fraction)"],
    ),
    "Turns and tools": (
        [r"rollout/turns", r"rollout/tool_calls", r"rollout/out_of_turns_fraction"],
        [_TASK + r"rollout/(turns|\w+_calls|(cut_turn|out_of_turns)_fraction)"],
    ),
    "Stability": (
        [r"actor/entropy", r"actor/grad_norm", r"rollout/logprob_gap"],
        [
            r"rollout/(logprob_gap_max|staleness|num_failed_gradings)",
            r"(actor|critic)/(?!tokens_|peak_memory|mfu|optimizer_steps).+",
            r"advantage/(std|num_groups_without_signal)",
        ],
    ),
    "Speed": (
        [r"time/step", r"seconds per step, by phase"],
        [
            r"actor/(tokens_per_second|mfu|peak_memory_gb)",
            r"time/\w+_idle",
            r"engine/.+",
            r"rollout/accept_length",
        ],
    ),
}


@dataclass(frozen=True)
class Section:
    title: str
    open: list[Chart]
    more: list[Chart]


def score_names(logged: Collection[str]) -> tuple[str, str]:
    """Returns the metrics that best say how training and validation are going. One that is absent is ""."""
    training, validation = (
        next((name for name in choices if name in logged), "")
        for choices in (_TRAINING_SCORES, VALIDATION_SCORES)
    )
    return training, validation


def arrange(names: list[str], make_chart: Callable[[str], Chart]) -> list[Section]:
    """Sorts the names under the headings. One that no heading takes gets no chart."""
    training_score, validation_score = score_names(names)
    scores = {
        "training_score": training_score,
        "validation_score": validation_score,
        "benchmark_score": validation_score.removeprefix("val/"),
    }
    remaining = list(names)

    def take(patterns: list[str]) -> list[Chart]:
        taken = []
        for template in patterns:
            pattern = template.format_map(scores)
            taken += [name for name in remaining if re.fullmatch(pattern, name)]
            remaining[:] = [name for name in remaining if name not in taken]
        return [make_chart(name) for name in taken]

    sections = [Section(title, take(shown), take(more)) for title, (shown, more) in _LAYOUT.items()]
    return [section for section in sections if section.open or section.more]


def all_charts(sections: list[Section]) -> list[Chart]:
    return [chart for section in sections for chart in (*section.open, *section.more)]
