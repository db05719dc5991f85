"""What is trained, the fields that it needs, and the scorers that add them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from megarl.algorithms import add_advantages, estimator_reads_tokens
from megarl.batch import Batch
from megarl.cluster.workers import WorkerGroup
from megarl.config import Config
from megarl.controller.trainers import TrainerGroup
from megarl.workers.tokens import TokenWorker


@dataclass(frozen=True)
class Scorer:
    """A forward pass that adds fields to a batch, for the rows where a bool `[B]` is true."""

    phase: str  # its name among the step's times
    score: Callable[[Batch, Tensor], Batch]


def scorers(actor: TrainerGroup, critic: TrainerGroup | None) -> dict[str, Scorer]:
    """By the field that each is asked for."""

    def policy(batch: Batch, rows: Tensor) -> Batch:
        outputs = actor.infer(batch, rows)
        return batch.replace(old_logprobs=outputs.per_token, logprob_gap=outputs.gaps)

    def reference(batch: Batch, rows: Tensor) -> Batch:
        return batch.replace(ref_logprobs=actor.logprobs(batch, rows, reference=True))

    def value(batch: Batch, rows: Tensor) -> Batch:
        assert critic
        values, next_value = critic.values(batch, rows)
        return batch.replace(values=values, next_value=next_value)

    return {
        "old_logprobs": Scorer("logprobs", policy),
        "ref_logprobs": Scorer("reference", reference),
        "values": Scorer("values", value),
    }


class Objective(Protocol):
    def trains_actor(self, step: int) -> bool: ...

    def needs(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """The fields that scorers must add to a masked batch, each with the rows that need it."""

    def add_targets(self, batch: Batch) -> Batch:
        """The scored batch, with what the losses pull towards."""


class Reinforcement:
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
