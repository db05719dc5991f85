"""Stops a run whose reward function fails too often. Such samples are masked, so it would learn little."""

import logging
from collections import Counter

import torch

from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.config import Config
from megarl.config.schema.tasks import task_prefix
from megarl.errors import RunError
from megarl.metrics.batch_metrics import grading_failed

log = logging.getLogger(__name__)

# The limits unless `reward.max_error_fraction` is set.
_MAX_IN_ONE_STEP = 0.9
_MAX_LASTING = 0.2
_LASTING_STEPS = 3


class GradingCheck:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._bad_steps = Counter[str]()  # in a row, by task

    def check(self, batch: Batch) -> None:
        batch = join_episodes(batch)
        self._check_step(batch)
        self._check_lasting(batch)

    def _check_step(self, batch: Batch) -> None:
        """A task that sets `reward.max_error_fraction` is counted alone, and the others together."""
        tasks = self._config.tasks
        own_limits = {name for name, task in tasks.items() if "max_error_fraction" in task.own_keys("reward")}
        pools = [task if task in own_limits else "" for task in batch.task]
        for pool in sorted(set(pools)):
            share, summary = _failures(batch, [name == pool for name in pools])
            limit = self._config.for_task(pool).reward.max_error_fraction
            if share > (_MAX_IN_ONE_STEP if limit is None else limit):
                raise RunError(f"{task_prefix(pool)}reward.max_error_fraction is exceeded: {summary}")
            if share:
                log.warning("%s", summary)

    def _check_lasting(self, batch: Batch) -> None:
        """Checks each task alone, so that a small task cannot fail for ever among larger ones."""
        for task in sorted(set(batch.task)):
            if self._config.for_task(task).reward.max_error_fraction is not None:
                continue
            share, summary = _failures(batch, [name == task for name in batch.task])
            self._bad_steps[task] = self._bad_steps[task] + 1 if share > _MAX_LASTING else 0
            if self._bad_steps[task] >= _LASTING_STEPS:
                raise RunError(
                    f"over {_MAX_LASTING:.0%} of the gradings failed in {_LASTING_STEPS} steps in a row. "
                    "Such samples do not train, so return a low reward for a response that cannot be graded, "
                    f"or set {task_prefix(task)}reward.max_error_fraction. In the last step, {summary}"
                )


def _failures(batch: Batch, rows: list[bool]) -> tuple[float, str]:
    """Returns the share of these episodes' gradings that failed, and a sentence about them."""
    graded = (batch.loss_multiplier > 0) & torch.tensor(rows)
    failed = (graded & grading_failed(batch)).nonzero().flatten().tolist()
    if not failed:
        return 0.0, ""
    first, count = batch.select(failed[:1]), int(graded.sum())
    of_task = f", of the task {first.task[0]}" if first.task[0] else ""
    summary = f"{len(failed)} of {count} gradings failed. The first{of_task}: {first.error[0]}"
    return len(failed) / count, summary
