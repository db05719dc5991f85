"""What a run shows on the terminal."""

import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from megarl.algorithms.objectives import MetricGroup, Objective
from megarl.metrics.names import split_metric_name

_SHOWN_SCORE = re.compile(r"(?s)val/(?:reward/(.+)|(pass@\d+|truncated_fraction|loss))")


def _columns(objective: Objective) -> list[tuple[str, str, str]]:
    """The heading, metric and format of each column that this objective fills."""
    has_rewards = MetricGroup.REWARDS in objective.metric_groups
    samples = MetricGroup.SAMPLING in objective.metric_groups
    is_shown = {
        ("reward", "reward/mean", ".3f"): has_rewards,
        ("truncated", "rollout/truncated_fraction", ".0%"): samples,
        ("trained", "mask/num_valid_samples", "d"): True,
        ("teacher KL", "actor/teacher_kl", ".3f"): objective.uses_teacher,
        ("loss", "actor/loss", ".3f"): True,
        ("grad norm", "actor/grad_norm", ".2f"): True,
        ("gap", "rollout/logprob_gap", ".1e"): samples,
        ("seconds", "time/step", ".1f"): True,
    }
    return [column for column, shown in is_shown.items() if shown]


class Display:
    """A line for each stage of the start-up and each step. A terminal also gets a spinner with a clock."""

    def __init__(self, objective: Objective | None = None) -> None:
        """Without an objective it shows no steps."""
        console = Console(stderr=True)
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self._spinner = Progress(
            *columns,
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._spinner.add_task("")
        self._start = time.monotonic()
        self._has_heading = False
        self._columns = _columns(objective) if objective else []

    @contextmanager
    def live(self) -> Iterator[None]:
        self._spinner.start()
        try:
            yield
        finally:
            self._spinner.live.stop()

    def working_on(self, what: str) -> None:
        self._spinner.reset(self._task, description=what)

    def status(self, what: str) -> None:
        self.working_on(what)
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        print(f"[{minutes}:{seconds:02}] {what}", file=sys.stderr, flush=True)

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._has_heading:
            self._has_heading = True
            print(" step" + "".join(f"{heading:>11}" for heading, _, _ in self._columns))
        cells = (format(metrics[name], spec) if name in metrics else "-" for _, name, spec in self._columns)
        print(f"{step:>5}" + "".join(f"{cell:>11}" for cell in cells), flush=True)

    def validation(self, step: int, metrics: Mapping[str, float]) -> None:
        for subset, scores in _validation_scores(metrics).items():
            heading = ", ".join([f"validation at step {step}", *filter(None, subset)])
            print(f"{heading}: {', '.join(scores)}", flush=True)


def _validation_scores(metrics: Mapping[str, float]) -> dict[tuple[str, str], list[str]]:
    """By task and data source, where "" stands for all."""
    has_tasks = any(name.startswith("task/") for name in metrics)
    scores = defaultdict(list)
    for name, value in metrics.items():
        task, source, score = split_metric_name(name)
        is_repeated = has_tasks and source and not task  # each source is shown under its own task
        if (shown := _SHOWN_SCORE.fullmatch(score)) and not is_repeated:
            source = source if source.isprintable() else repr(source)
            label = "reward" if shown[1] == "mean" else shown[1] or shown[2]
            scores[task, source].append(f"{label} {value:.3f}")
    return scores
