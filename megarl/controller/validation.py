"""Validation: samples and grades the held-out prompts."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from megarl.algorithms import load_objective
from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.grading_failures import GradingCheck
from megarl.data import Prompt, fingerprint
from megarl.engines.generation_client import SamplingParams
from megarl.metrics.loggers import read_metrics
from megarl.metrics.validation_metrics import validation_metrics
from megarl.rollout.schedule.dispatcher import Dispatcher, RolloutJob
from megarl.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


class RolloutValidator:
    def __init__(self, config: Config, prompts: Sequence[Prompt], dispatcher: Dispatcher) -> None:
        self._config, self._prompts, self._dispatcher = config, prompts, dispatcher
        self._task_configs = config.task_configs
        self._problem_indices = torch.tensor(self._number_problems(), dtype=torch.int64)

    def validate(self, step: int) -> dict[str, float]:
        """Returns the metrics, and stores the samples in the run folder."""
        batch = self.sample(step)
        RunFolder(self._config).write_validation(batch, step)
        GradingCheck(self._config).check(batch)
        return validation_metrics(batch, load_objective(self._config).metric_groups)

    def sample(self, step: int = 0) -> Batch:
        jobs = [self._job(group, prompt, step) for group, prompt in enumerate(self._prompts)]
        groups = []
        for ticket in self._dispatcher.submit(jobs):
            while ticket.group is None:
                self._dispatcher.wait()
            groups.append(ticket.group)
        batch = Batch.cat(groups)
        if too_long := len(batch.group[batch.loss_multiplier == 0].unique()):
            log.warning("%d validation prompts are over data.max_prompt_tokens and were not scored", too_long)
        return batch.replace(prompt_index=self._problem_indices[batch.group])

    def _number_problems(self) -> list[int]:
        """Gives each row the index of the first that is identical, so that they count as one problem.

        Benchmarks such as AIME come with each row many times over. Other columns, such as a running id, do
        not tell rows apart, unless an environment or agent may build its task from them.
        """
        first_index: dict[tuple[str, str, str], int] = {}
        indices = []
        for prompt in self._prompts:
            has_turns = self._task_configs[prompt.task].rollout.has_turns
            extra_info = prompt.extra_info if has_turns else {"tools": prompt.tools}
            content = fingerprint([dataclasses.replace(prompt, extra_info=extra_info, loss_multiplier=1.0)])
            indices.append(first_index.setdefault((prompt.task, prompt.data_source, content), prompt.index))
        return indices

    def _job(self, group: int, prompt: Prompt, step: int) -> RolloutJob:
        config = self._task_configs[prompt.task]
        rollout, validation = config.rollout, config.validation
        temperature = rollout.temperature if validation.temperature is None else validation.temperature
        sampling = SamplingParams(
            temperature, validation.top_p or rollout.top_p, rollout.stop, top_k=rollout.top_k
        )
        unmasked = dataclasses.replace(prompt, loss_multiplier=1.0)
        return RolloutJob(
            group, unmasked, validation.samples_per_prompt, sampling, is_validation=True, step=step
        )


def lacks_validation(config: Config, step: int) -> bool:
    """Whether a validation was due after that step, and `metrics.jsonl` does not have it."""
    if not config.has_validation or not config.validation.is_due(step, config.run.steps):
        return False
    lines = [line for line in read_metrics(Path(str(config.run.dir))) if line["step"] == step]
    return not any(name.startswith(("val/", "time/validation")) for line in lines for name in line)
