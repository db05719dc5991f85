"""What is trained, the fields that it needs, and the scorers that add them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megarl.algorithms import add_advantages, estimator_reads_tokens
from megarl.batch import Batch, Ragged
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import Config
from megarl.controller.trainer_group import TrainerGroup
from megarl.workers.token_worker import TokenWorker

_TASK = re.compile(r"^task/[^/]+/")


@dataclass(frozen=True)
class Scorer:
    """A forward pass that adds fields to a batch, for the rows where a bool `[B]` is true."""

    phase: str  # its name among the step's times
    score: Callable[[Batch, Tensor], Batch]


class Frozen(Protocol):
    """A model that only scores: Megatron's ranks, or a server."""

    def logprobs(self, batch: Batch, rows: Tensor) -> Ragged: ...


def scorers(
    actor: TrainerGroup, critic: TrainerGroup | None, frozen: Mapping[str, Frozen]
) -> dict[str, Scorer]:
    """By the field that each is asked for. `frozen` is by role."""

    def policy(batch: Batch, rows: Tensor) -> Batch:
        outputs = actor.infer(batch, rows)
        return batch.replace(old_logprobs=outputs.per_token, logprob_gap=outputs.gaps)

    def reference(batch: Batch, rows: Tensor) -> Batch:
        if "reference" in frozen:
            return batch.replace(ref_logprobs=frozen["reference"].logprobs(batch, rows))
        return batch.replace(ref_logprobs=actor.logprobs(batch, rows, reference=True))

    def teacher(batch: Batch, rows: Tensor) -> Batch:
        return batch.replace(teacher_logprobs=frozen["teacher"].logprobs(batch, rows))

    def value(batch: Batch, rows: Tensor) -> Batch:
        assert critic
        values, next_value = critic.values(batch, rows)
        return batch.replace(values=values, next_value=next_value)

    return {
        "old_logprobs": Scorer("logprobs", policy),
        "ref_logprobs": Scorer("reference", reference),
        "teacher_logprobs": Scorer("teacher", teacher),
        "values": Scorer("values", value),
    }


class Objective(Protocol):
    is_on_policy: bool  # whether it compares the actor's log-probs with those from before the step
    idle_metrics: str | None  # a pattern for those that would say nothing

    def trains_actor(self, step: int) -> bool: ...

    def needs(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """The fields that scorers must add to a masked batch, each with the rows that need it."""

    def add_targets(self, batch: Batch) -> Batch:
        """The scored batch, with what the losses pull towards."""


class Reinforcement:
    is_on_policy = True
    idle_metrics: str | None = None

    def __init__(self, config: Config, tokens: WorkerGroup[TokenWorker]) -> None:
        self._config, self._tokens = config, tokens

    def trains_actor(self, step: int) -> bool:
        return not self._config.uses_critic or step > self._config.critic.warmup_steps

    def needs(self, batch: Batch, step: int) -> dict[str, Tensor]:
        config, needs = self._config, {}
        if config.uses_reference and config.algorithm.kl_in == "reward":
            needs = {"old_logprobs": batch.votes, "ref_logprobs": batch.votes}
        elif config.uses_reference and self.trains_actor(step):
            needs = {"ref_logprobs": batch.sample_mask > 0}
        if config.uses_critic:
            needs["values"] = batch.votes
        return needs

    def add_targets(self, batch: Batch) -> Batch:
        if estimator_reads_tokens(self._config):
            return self._tokens.call_one(0, TokenWorker.add_advantages, batch)
        return add_advantages(batch, self._config)


class Distillation(Reinforcement):
    """The loss adds the teacher's part to the reward's advantages, if there is a reward."""

    def __init__(self, config: Config, tokens: WorkerGroup[TokenWorker]) -> None:
        super().__init__(config, tokens)
        if not config.uses_reward and not config.rollout.from_file:
            self.idle_metrics = r"reward/|pass@|num_failed_gradings"

    def needs(self, batch: Batch, step: int) -> dict[str, Tensor]:
        return super().needs(batch, step) | {"teacher_logprobs": batch.sample_mask > 0}


class Supervision:
    is_on_policy = False
    idle_metrics: str | None = r"reward/|advantage/|rollout/(?!response_length|weight_version)"

    def __init__(self, config: Config) -> None:
        self._config = config

    def trains_actor(self, step: int) -> bool:
        return True

    def needs(self, batch: Batch, step: int) -> dict[str, Tensor]:
        return {}

    def add_targets(self, batch: Batch) -> Batch:
        return add_advantages(batch, self._config)


def choose_objective(config: Config, tokens: WorkerGroup[TokenWorker]) -> Objective:
    if config.is_supervised:
        return Supervision(config)
    return Distillation(config, tokens) if config.is_distilling else Reinforcement(config, tokens)


def without_idle(metrics: dict[str, float], objective: Objective) -> dict[str, float]:
    if objective.idle_metrics is None:
        return metrics
    idle = re.compile(f"(^|/)({objective.idle_metrics})")
    return {name: value for name, value in metrics.items() if not idle.search(_TASK.sub("", name))}
