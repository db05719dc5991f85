"""The keys for a run's length, its checkpoints and its validations."""

from typing import Annotated, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from megarl.config.schema.fields import LocalPath, OneOrMany, Section, Text, TopP


class RunConfig(Section):
    dir: LocalPath | None = None
    """The run folder; `runs/<recipe name>` if unset. Every node must see it."""
    steps: PositiveInt = 100
    """The step at which the run ends."""
    epochs: PositiveInt | None = None
    """Passes over `data.train`, from which `steps` then follows."""
    start_from: LocalPath | None = None
    """Another run's folder, or one of its checkpoints. This run goes on from there, and only reads it."""
    seed: NonNegativeInt = 0
    """Fixes data order and initialisation, and seeds the engines."""
    loggers: Annotated[list[Literal["tensorboard", "wandb"]], OneOrMany] = []
    """Where metrics go besides `metrics.jsonl`."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints. The last step is saved too. 0 saves only a run that stops early."""
    keep_last: PositiveInt | None = None
    """How many of the newest checkpoints stay; all if unset."""
    keep_best: Text | None = None
    """A metric. The checkpoint where it is highest stays as well; for a loss or a KL, the lowest."""
    keep_rollouts: NonNegativeInt | None = None
    """How many of the newest steps' rollout files stay; all if unset. At 0, no validation samples do."""

    def is_due(self, step: int, last_step: int) -> bool:
        return self.every > 0 and (step == last_step or step % self.every == 0)


class ValidationConfig(Section):
    every: NonNegativeInt = 0
    """Steps between validations. There is always one after the last step."""
    before_training: bool = True
    """Validate before the first step too."""
    max_prompts: PositiveInt | None = None
    """Use only the first so many prompts of each data source."""
    samples_per_prompt: PositiveInt = 1
    """Responses to each prompt. With more than one, pass@k is logged."""
    max_new_tokens: PositiveInt | None = None
    """The cap on a response, for every task. If unset, the rollout's."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. If unset, the rollout's."""
    top_p: TopP | None = None
    """If unset, the rollout's."""

    def is_due(self, step: int, last_step: int) -> bool:
        return step == last_step or (self.every > 0 and step % self.every == 0)
