"""Scores the validation prompts, and checks that a batch's graders worked."""

import dataclasses
import logging
from collections.abc import Sequence

import torch

from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.config import Config
from megarl.config.tasks import task_prefix
from megarl.controller.dispatcher import Dispatcher
from megarl.controller.folder import RunFolder
from megarl.data import Prompt
from megarl.engines.client import Sampling
from megarl.errors import RunError
from megarl.metrics.batches import validation_metrics
from megarl.workers.rollout import Job

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, config: Config, prompts: Sequence[Prompt], dispatcher: Dispatcher) -> None:
        self._config, self._prompts, self._dispatcher = config, prompts, dispatcher

    def validate(self, step: int) -> dict[str, float]:
        """Keeps the samples in the run's folder."""
        batch = self.sample()
        RunFolder(self._config).write_validation(batch, step)
        return validation_metrics(batch)

    def sample(self) -> Batch:
        jobs = [self._job(group, prompt) for group, prompt in enumerate(self._prompts)]
        groups = []
        for ticket in self._dispatcher.submit(jobs):
            while ticket.group is None:
                self._dispatcher.wait()
            groups.append(ticket.group)
        batch = Batch.cat(groups)
        check_grading(batch, self._config)
        if too_long := len(batch.group[batch.loss_multiplier == 0].unique()):
            log.warning("%d validation prompts are over data.max_prompt_tokens and were not scored", too_long)
        return batch

    def _job(self, group: int, prompt: Prompt) -> Job:
        rollout, validation = self._config.for_task(prompt.task).rollout, self._config.validation
        temperature = rollout.temperature if validation.temperature is None else validation.temperature
        sampling = Sampling(temperature, validation.top_p or rollout.top_p, rollout.stop, top_k=rollout.top_k)
        unmasked = dataclasses.replace(prompt, loss_multiplier=1.0)
        return Job(group, unmasked, validation.samples_per_prompt, sampling, validates=True)


def check_grading(batch: Batch, config: Config) -> None:
    """A task that sets `reward.max_error_fraction` is counted alone, and the others together."""
    batch = join_episodes(batch)
    own_limits = {
        name for name, task in config.tasks.items() if "max_error_fraction" in task.own_keys("reward")
    }
    pools = [task if task in own_limits else "" for task in batch.task]
    for pool in sorted(set(pools)):
        graded = (batch.loss_multiplier > 0) & torch.tensor([own == pool for own in pools])
        failed = (graded & ~batch.reward.isfinite()).nonzero().flatten().tolist()
        if not failed:
            continue
        first = batch.select(failed[:1])
        of_task = f", of the task {first.task[0]}" if first.task[0] else ""
        summary = (
            f"{len(failed)} of {int(graded.sum())} gradings failed. The first{of_task}: {first.error[0]}"
        )
        if len(failed) > config.for_task(pool).reward.max_error_fraction * graded.sum():
            raise RunError(f"{task_prefix(pool)}reward.max_error_fraction is exceeded: {summary}")
        log.warning("%s", summary)
