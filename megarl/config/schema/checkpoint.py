"""The section `checkpoint`: when a run saves, and what it keeps."""

from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt

from megarl.config.schema.section import Resume, Section, Text


class CheckpointConfig(Section):
    every: Annotated[NonNegativeInt, Resume.FREE] = 50
    """The number of steps between checkpoints. The last step is saved too. With 0, a run saves only if it
    stops early."""
    keep_last: Annotated[PositiveInt | None, Resume.FREE] = None
    """How many of the newest checkpoints are kept. If unset, all are."""
    keep_best: Annotated[Text | None, Resume.FREE] = None
    """Also keep the checkpoint at which this metric is highest, or lowest if it is a loss or a KL."""
    keep_rollouts: Annotated[NonNegativeInt | None, Resume.FREE] = None
    """How many of the newest steps keep their rollout files. If unset, all do. With 0, validation samples are
    not kept either."""

    def is_due(self, step: int, last_step: int) -> bool:
        return self.every > 0 and (step == last_step or step % self.every == 0)
