"""What an objective declares. A new one subclasses `Objective`, and overrides what differs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import Flag, auto

from torch import Tensor

from megarl.algorithms.trained_tokens import TrainedTokens
from megarl.batch import Batch
from megarl.config import Config
from megarl.config.unused_keys import UnusedKeys, keys_except

# The keys of `algorithm` that take effect whatever the objective's loss is.
_KEYS_OUTSIDE_THE_LOSS = (
    *("objective", "teacher", "reference"),
    *("loss_aggregation", "dynamic_sampling", "max_refills"),
)


class MetricGroup(Flag):
    """The metrics that an objective may leave out. Masks, lengths, losses and times are always logged."""

    REWARDS = auto()  # reward/*, pass@k and the count of failed gradings
    SAMPLING = auto()  # truncation, looping, and the gap between the engine's log-probs and the trainer's
    ADVANTAGES = auto()  # advantage/*
    ALL = REWARDS | SAMPLING | ADVANTAGES


class Objective(ABC):
    """What a run trains: the loss, the models and batch fields that the loss needs, and the metrics.

    Every process builds its own instance from the config, so an objective keeps no state between calls.
    The defaults suit a loss on graded rollouts that needs no model besides the actor.
    """

    def __init__(self, config: Config) -> None:
        self.config = config

    # What the run must start.

    @property
    def samples_responses(self) -> bool:
        """Whether engines generate the responses. If not, the data set's own answers are trained on."""
        return True

    @property
    def needs_reward(self) -> bool:
        """Whether every sample must have a reward. One that lacks it is then masked as `reward_error`."""
        return self.samples_responses

    @property
    def uses_critic(self) -> bool:
        return False

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def uses_teacher(self) -> bool:
        return False

    def check(self) -> None:  # noqa: B027 (optional to override)
        """Raises an InputError for settings that it cannot train with. No worker has started yet."""

    def unused_keys(self) -> Iterator[UnusedKeys]:
        """The config keys that this objective ignores, so that a user who sets one is warned.

        Override this if your objective reads the keys of RL's loss.
        """
        yield from self._unused_teacher_keys()
        keys = keys_except("algorithm", *_KEYS_OUTSIDE_THE_LOSS)
        yield UnusedKeys(keys, "only the objectives rl and distill read it")

    def _unused_teacher_keys(self) -> Iterator[UnusedKeys]:
        if not self.uses_teacher:
            keys = ["algorithm.teacher", "algorithm.reward_weight", "teacher"]
            yield UnusedKeys(keys, f"algorithm.objective is {self.config.algorithm.objective}, not distill")

    # What the controller does with a step's batch, once it is masked.

    @property
    def needs_old_logprobs(self) -> bool:
        """Whether the loss compares the actor's log-probs with those that it had before the step."""
        return False

    def required_fields(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """The fields that forward passes must add, each with the rows that need it: bool `[B]`.

        The choices are `old_logprobs`, `ref_logprobs`, `teacher_logprobs` and `values`.
        """
        return {}

    def add_targets(self, batch: Batch) -> Batch:
        """Adds what the loss trains towards, such as advantages."""
        return batch

    @property
    def targets_read_tokens(self) -> bool:
        """Whether `add_targets` reads per-token fields. It then runs in a worker, not in the controller."""
        return False

    def trains_actor(self, step: int) -> bool:
        return True

    def may_have_gradient(self, batch: Batch) -> Tensor | bool:
        """False for each row whose loss is known to have no gradient. The actor skips those rows."""
        return True

    def why_not_streamed(self) -> str | None:
        """Why the actor must wait for the whole batch, or None if each group's targets stand alone."""
        return "the objective may look beyond a group"

    # What the actor's ranks compute.

    @property
    def loss_aggregation(self) -> str:
        return self.config.algorithm.loss_aggregation

    @property
    def trains_entropy(self) -> bool:
        """Whether the loss needs the entropy's gradient, which makes the backward pass slower."""
        return True

    @abstractmethod
    def token_losses(self, tokens: TrainedTokens, logprobs: Tensor, entropy: Tensor) -> Tensor:
        """One loss for each token, unweighted. Masks and denominators are applied afterwards."""

    # What is logged.

    def describe_loss(self) -> Iterator[str]:
        """Phrases for the summary that a run starts with."""
        yield f"objective {self.config.algorithm.objective}"
        yield self.loss_aggregation

    @property
    def metric_groups(self) -> MetricGroup:
        return MetricGroup.REWARDS | MetricGroup.SAMPLING

    def for_report(self, batch: Batch) -> Batch:
        """The trained batch as metrics, rollout files and replays should show it."""
        return batch
