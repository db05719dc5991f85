"""Trains the runs of a sweep that have not finished, and summarises those that have."""

import logging
import statistics
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megarl.analysis.finding_runs import record_arms
from megarl.analysis.sweeps.grid import ConfigsByArm, SweepConfig
from megarl.config import Config
from megarl.config.comparing import check_same_training, with_defaults_of
from megarl.config.migrations import OLD_DEFAULTS
from megarl.config.unused_keys import keys_without_effect
from megarl.controller.signals import StopSignals
from megarl.errors import RunError
from megarl.metrics.loggers import read_metrics, suggest_metric
from megarl.runs.history import read_history
from megarl.utils.files import by_step

if TYPE_CHECKING:
    from megarl.analysis.sweeps.parallel import RunOutcome

log = logging.getLogger(__name__)


def resolve_configs(arms: ConfigsByArm) -> ConfigsByArm:
    """Returns the configs with the sweep's defaults, and with `run.epochs` turned into `run.steps`."""
    from megarl.controller.sources import resolve_lengths

    configs = [config for seeds in arms.values() for config in seeds]
    resolved = iter(resolve_lengths(_with_sweep_defaults(configs)))
    return {name: [next(resolved) for _ in seeds] for name, seeds in arms.items()}


def _with_sweep_defaults(configs: list[Config]) -> list[Config]:
    """A sweep that an earlier release began keeps that release's defaults, so its runs stay comparable."""
    begun = [config for config in configs if (Path(str(config.run.dir)) / "config.yaml").is_file()]
    if not begun:
        return configs
    # A key that an arm sets itself says nothing about the defaults, so take the run that sets the fewest.
    plainest = min(begun, key=lambda config: len(OLD_DEFAULTS.keys() & config.data.model_fields_set))
    stored = read_history(Path(str(plainest.run.dir))).latest
    return [with_defaults_of(stored, config) for config in configs]


def run_sweep(sweep: SweepConfig, arms: ConfigsByArm) -> bool:
    """Trains every unfinished run, and returns False if SIGTERM stopped the sweep.

    The first seed of every arm comes before any second seed, so an unfinished sweep already compares all.
    """
    from megarl.analysis.sweeps.parallel import max_parallel_runs, train_in_parallel

    all_runs = [(arm, seeds[index]) for index in range(len(sweep.seeds)) for arm, seeds in arms.items()]
    pending = [(arm, config) for arm, config in all_runs if _metrics_if_finished(config) is None]
    _prepare(pending)
    if pending:
        record_arms([Path(str(seeds[0].run.dir)).parent for seeds in arms.values()])
    configs = [config for _, config in pending]
    labels = [f"{arm}, seed {config.run.seed}" for arm, config in pending]

    def announce(index: int, log_file: Path | None) -> None:
        heading = f"run {len(all_runs) - len(pending) + index + 1} of {len(all_runs)}: {labels[index]}"
        print(f"{heading}; see {log_file}" if log_file else f"\n{heading}", file=sys.stderr, flush=True)

    max_running = max_parallel_runs(configs, sweep.parallel)
    if max_running > 1:
        outcomes = train_in_parallel(configs, max_running, announce)
    else:
        outcomes = _train_one_by_one(configs, announce)
    failed = []
    is_stopped = False
    has_checked_metrics = False
    with closing(outcomes):
        for index, outcome in outcomes:
            if isinstance(outcome, RunError):  # one arm may diverge, and the others should still train
                log.warning("%s failed: %s", labels[index], outcome)
                failed.append(labels[index])
            elif outcome == "stopped":
                is_stopped = True
            elif not has_checked_metrics and len(pending) > 1:
                has_checked_metrics = True
                _warn_of_unknown_metrics(sweep, _metrics_if_finished(configs[index]) or [], labels[index])
    if failed and not is_stopped:
        raise RunError(f"these runs failed: {'; '.join(failed)}. Run the same command to try them again")
    return not is_stopped


def _prepare(pending: list[tuple[str, Config]]) -> None:
    """Checks one run of each arm, and fixes the checkpoint from which each run forks."""
    from megarl.controller import runs
    from megarl.runs.resuming import find_checkpoint, record_fork_step

    for arm, config in dict(pending).items():
        runs.check(config)
        for key, reason in keys_without_effect(config):
            log.warning("%s: %s has no effect: %s", arm, key, reason)
    # The source may still be training, and all arms must fork from the same step of it.
    for _, config in pending:
        record_fork_step(config, find_checkpoint(config, Path(str(config.run.dir))))


def _train_one_by_one(
    configs: Sequence[Config], announce: Callable[[int, None], None]
) -> Generator[tuple[int, "RunOutcome"]]:
    from megarl.controller import runs

    sigterms_before = StopSignals.sigterms_handled
    for index, config in enumerate(configs):
        # A SIGTERM does not show in the previous run's result if that was in its last step, or failed.
        if StopSignals.sigterms_handled > sigterms_before:
            yield index, "stopped"
            return
        announce(index, None)
        try:
            last_step = runs.train(config)
        except RunError as error:
            yield index, error
            continue
        if last_step < config.run.steps:
            yield index, "stopped"
            return
        yield index, "finished"


def _warn_of_unknown_metrics(sweep: SweepConfig, steps: list[dict[str, float]], run_label: str) -> None:
    """This must wait until a run has finished, because a reward function names its own components."""
    logged = {name for step in steps for name in step}
    for statistic, metric in sweep.requested_columns:
        if logged and metric not in logged:
            hint = suggest_metric(metric, logged)
            log.warning("sweep.%s: %s has no metric %s%s", statistic, run_label, metric, hint)


def summarize_sweep(sweep: SweepConfig, arms: ConfigsByArm) -> list[dict[str, Any]]:
    """Returns a row for each arm, with each metric's mean and standard deviation over the finished seeds."""
    rows = []
    all_steps = []
    for arm, configs in arms.items():
        steps_by_seed = {}
        for config in configs:
            if (steps := _metrics_if_finished(config)) is not None:
                steps_by_seed[config.run.seed] = steps
                all_steps += steps
        metrics = {}
        for statistic, metric in sweep.columns:
            values = []
            for steps in steps_by_seed.values():
                if curve := [step[metric] for step in steps if metric in step]:
                    values.append(curve[-1] if statistic == "final" else statistics.fmean(curve))
            if values:
                std = statistics.stdev(values) if len(values) > 1 else None
                metrics[f"{statistic} {metric}"] = {
                    "mean": statistics.fmean(values),
                    "std": std,
                    "values": values,
                }
        rows.append({"name": arm, "seeds": list(steps_by_seed), "metrics": metrics})
    _warn_of_unknown_metrics(sweep, all_steps, "the sweep")
    return rows


def _metrics_if_finished(config: Config) -> list[dict[str, float]] | None:
    """Returns the metrics of each step, or None if the run has work left.

    It raises an InputError if the folder holds a run that was trained with other settings.
    """
    from megarl.controller.validation import lacks_validation

    folder = Path(str(config.run.dir))
    steps = read_metrics(folder)
    if not steps:
        return None
    stored = read_history(folder).latest  # a fork of an earlier release's run has that run's defaults
    check_same_training(with_defaults_of(stored, config), stored, folder)
    last = config.run.steps
    if steps[-1]["step"] < last or (steps[-1]["step"] == last and lacks_validation(config, last)):
        return None
    # A step's time is logged after its save, so it proves the save even if the checkpoints were deleted.
    is_saved = "time/step" in steps[-1] or max(by_step(folder / "checkpoints"), default=0) >= last
    if config.checkpoint.every and not is_saved:
        return None
    return [step for step in steps if step["step"] <= last]
