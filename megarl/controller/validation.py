"""Scores the validation prompts, and checks that a batch's graders worked."""

import dataclasses
import logging
from collections.abc import Sequence

from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.dispatcher import Dispatcher
from megarl.data import Prompt
from megarl.engines.client import Sampling
from megarl.errors import RunError
from megarl.metrics.batches import validation_metrics
from megarl.workers.rollout import Job

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, config: Config, prompts: Sequence[Prompt], dispatcher: Dispatcher) -> None:
        self._config, self._prompts, self._dispatcher = config, prompts, dispatcher

    def validate(self) -> dict[str, float]:
        rollout, validation = self._config.rollout, self._config.validation
        temperature = rollout.temperature if validation.temperature is None else validation.temperature
        sampling = Sampling(temperature, validation.top_p or rollout.top_p, rollout.stop, top_k=rollout.top_k)
        jobs = [
            Job(
                group,
                dataclasses.replace(prompt, loss_multiplier=1.0),
                validation.samples_per_prompt,
                sampling,
            )
            for group, prompt in enumerate(self._prompts)
        ]
        groups = []
        for ticket in self._dispatcher.submit(jobs):
            while ticket.group is None:
                self._dispatcher.wait()
            groups.append(ticket.group)
        batch = Batch.cat(groups)
        check_grading(batch, self._config)
        if too_long := len(batch.group[batch.loss_multiplier == 0].unique()):
            log.warning("%d validation prompts are over data.max_prompt_tokens and were not scored", too_long)
        return validation_metrics(batch)


def check_grading(batch: Batch, config: Config) -> None:
    graded = batch.loss_multiplier > 0
    failed = (graded & ~batch.reward.isfinite()).nonzero().flatten().tolist()
    if not failed:
        return
    first = batch.select(failed[:1]).error[0]
    summary = f"{len(failed)} of {int(graded.sum())} gradings failed. The first: {first}"
    if len(failed) > config.reward.max_error_fraction * graded.sum():
        raise RunError(f"reward.max_error_fraction is exceeded: {summary}")
    log.warning("%s", summary)
