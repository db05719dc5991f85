"""The section `validation`: when and how the model is scored on `data.validation`."""

from typing import Annotated

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from megarl.config.schema.section import Resume, Section, TopP, Trait


class ValidationConfig(Section):
    every: Annotated[NonNegativeInt, Resume.FREE] = 0
    """The number of steps between validations. The last step is always validated, even with 0."""
    before_training: Annotated[bool, Resume.FREE] = True
    """Also validate before the first step."""
    max_prompts: Annotated[PositiveInt | None, Resume.FREE, Trait.PER_TASK] = None
    """Use only this many prompts, from the start of each data source."""
    samples_per_prompt: Annotated[PositiveInt, Resume.FREE, Trait.PER_TASK] = 1
    """The number of responses to each prompt. With more than one, pass@k is logged."""
    max_new_tokens: Annotated[PositiveInt | None, Resume.FREE, Trait.PER_TASK] = None
    """The length limit of a response. If unset, `rollout.max_new_tokens`."""
    temperature: Annotated[NonNegativeFloat | None, Resume.FREE, Trait.PER_TASK] = None
    """The sampling temperature; 0 is greedy decoding. If unset, `rollout.temperature`."""
    top_p: Annotated[TopP | None, Resume.FREE, Trait.PER_TASK] = None
    """The threshold of nucleus sampling. If unset, `rollout.top_p`."""

    def is_due(self, step: int, last_step: int) -> bool:
        return step == last_step or (self.every > 0 and step % self.every == 0)
