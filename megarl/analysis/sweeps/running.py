"""Runs a sweep's runs, and sums them up."""

import logging
import statistics
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from megarl.analysis.sweeps.grid import Sweep
from megarl.config import Config
from megarl.config.comparing import check_same_training, with_defaults_of
from megarl.config.migrations import OLD_DEFAULTS
from megarl.config.unused_keys import keys_without_effect
from megarl.controller.signals import StopSignals
from megarl.errors import RunError
from megarl.metrics.loggers import read_metrics, suggest_metric
from megarl.runs.history import read_history
from megarl.utils.files import by_step

log = logging.getLogger(__name__)

type Cells = Mapping[str, Sequence[Config]]  # by arm and grid point, a config a seed


def resolve_cells(cells: Cells) -> dict[str, list[Config]]:
    """Returns the configs with the sweep's defaults, and with `run.epochs` turned into `run.steps`."""
    from megarl.controller.sources import resolve_lengths

    configs = [config for seeds in cells.values() for config in seeds]
    resolved = iter(resolve_lengths(_with_sweep_defaults(configs)))
    return {name: [next(resolved) for _ in seeds] for name, seeds in cells.items()}


def _with_sweep_defaults(configs: list[Config]) -> list[Config]:
    """A sweep that an earlier release began keeps that release's defaults, so that its runs compare."""
    begun = [config for config in configs if (Path(str(config.run.dir)) / "config.yaml").is_file()]
    if not begun:
        return configs
    # What an arm has set for itself says nothing of the defaults.
    plainest = min(begun, key=lambda config: len(OLD_DEFAULTS.keys() & config.data.model_fields_set))
    stored = read_history(Path(str(plainest.run.dir))).latest
    return [with_defaults_of(stored, config) for config in configs]


def run_sweep(sweep: Sweep, cells: Cells) -> bool:
    """Seed by seed, so that an unfinished sweep already compares all arms. False if SIGTERM stopped it."""
    from megarl.analysis.sweeps.parallel import count_room, train_side_by_side
    from megarl.controller import runs
    from megarl.runs.resuming import find_checkpoint, record_fork_step

    ordered = [pair for seed in zip(*cells.values(), strict=True) for pair in zip(cells, seed, strict=True)]
    pending = [(name, config) for name, config in ordered if _finished_steps(config) is None]
    for name, config in dict(pending).items():
        runs.check(config)
        for key, reason in keys_without_effect(config):
            log.warning("%s: %s has no effect: %s", name, key, reason)
    configs = [config for _, config in pending]
    for config in configs:  # now, so that all arms fork one step of a run that is still going
        record_fork_step(config, find_checkpoint(config, Path(str(config.run.dir))))
    labels = [f"{name}, seed {config.run.seed}" for name, config in pending]

    def announce(number: int, console: Path | None) -> None:
        heading = f"run {len(ordered) - len(pending) + number + 1} of {len(ordered)}: {labels[number]}"
        print(f"{heading}; see {console}" if console else f"\n{heading}", file=sys.stderr, flush=True)

    room = count_room(configs, sweep.parallel)
    outcomes = train_side_by_side(configs, room, announce) if room > 1 else _train_in_turn(configs, announce)
    failed, is_stopped, has_checked_names = [], False, False
    with closing(outcomes):
        for number, outcome in outcomes:
            if isinstance(outcome, RunError):  # one arm's divergence must not cost the others their night
                log.warning("%s failed: %s", labels[number], outcome)
                failed.append(labels[number])
            elif not outcome:
                is_stopped = True
            elif not has_checked_names and len(pending) > 1:
                has_checked_names = True
                _warn_of_unknown_metrics(sweep, _finished_steps(configs[number]) or [], labels[number])
    if failed and not is_stopped:
        raise RunError(f"these runs failed, and the same command tries them again: {'; '.join(failed)}")
    return not is_stopped


def _train_in_turn(
    configs: Sequence[Config], announce: Callable[[int, None], None]
) -> Generator[tuple[int, bool | RunError]]:
    from megarl.controller import runs

    sigterms = StopSignals.sigterms_handled
    for number, config in enumerate(configs):
        if StopSignals.sigterms_handled > sigterms:  # in the last step of the run before, or as that failed
            yield number, False
            return
        announce(number, None)
        try:
            is_finished = runs.train(config) >= config.run.steps
        except RunError as error:
            yield number, error
            continue
        yield number, is_finished
        if not is_finished:
            return


def _warn_of_unknown_metrics(sweep: Sweep, steps: list[dict[str, float]], whose: str) -> None:
    """A reward names its own components, so only a run can tell which metrics there are."""
    logged = {name for step in steps for name in step}
    for kind, metric in sweep.named_metrics:
        if logged and metric not in logged:
            hint = suggest_metric(metric, logged)
            log.warning("sweep.%s: %s has no metric %s%s", kind, whose, metric, hint)


def summarize_sweep(sweep: Sweep, cells: Cells) -> list[dict[str, Any]]:
    """For each cell, the mean and the standard deviation over its finished seeds."""
    rows, all_steps = [], []
    for name, configs in cells.items():
        finished = {c.run.seed: steps for c in configs if (steps := _finished_steps(c)) is not None}
        all_steps += [step for steps in finished.values() for step in steps]
        metrics = {}
        for kind, metric in sweep.metrics:
            series = ([step[metric] for step in steps if metric in step] for steps in finished.values())
            if values := [s[-1] if kind == "final" else statistics.fmean(s) for s in series if s]:
                spread = statistics.stdev(values) if len(values) > 1 else None
                metrics[f"{kind} {metric}"] = {
                    "mean": statistics.fmean(values),
                    "std": spread,
                    "values": values,
                }
        rows.append({"name": name, "seeds": list(finished), "metrics": metrics})
    _warn_of_unknown_metrics(sweep, all_steps, "the sweep")
    return rows


def _finished_steps(config: Config) -> list[dict[str, float]] | None:
    """The run's metrics, if it has ended. One that ran under other settings is refused."""
    from megarl.controller.validation import lacks_validation

    folder = Path(str(config.run.dir))
    if not (steps := read_metrics(folder)):
        return None
    stored = read_history(folder).latest  # a fork of an earlier release's run has that run's defaults
    check_same_training(with_defaults_of(stored, config), stored, folder)
    last = config.run.steps
    if steps[-1]["step"] < last or (steps[-1]["step"] == last and lacks_validation(config, last)):
        return None
    # A step's time is logged after its save, and still tells of the save once checkpoints are deleted.
    is_saved = "time/step" in steps[-1] or max(by_step(folder / "checkpoints"), default=0) >= last
    if config.checkpoint.every and not is_saved:
        return None
    return [step for step in steps if step["step"] <= config.run.steps]
