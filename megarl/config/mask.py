"""The keys that decide which samples train."""

from typing import Annotated, Literal

from pydantic import PositiveFloat

from megarl.config.fields import OneOrMany, Plugin, Section


class MaskConfig(Section):
    overlong_filtering: bool = False
    """Mask responses that ended on a length limit."""
    env_flags: bool = True
    """Mask responses for which the environment or the reward function set `mask_sample`."""
    keep_in_baseline: Annotated[list[Literal["env", "truncated", "mismatch"]], OneOrMany] = []
    """Rows masked for these reasons alone still vote in group and batch statistics."""
    max_logprob_gap: PositiveFloat | None = None
    """Mask rows whose mean engine-against-trainer log-prob gap is larger."""
    rules: Annotated[list[Plugin], OneOrMany] = []
    """Import paths of your own mask rules."""
