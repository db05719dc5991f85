"""The keys that decide which samples train."""

from typing import Annotated

from pydantic import PositiveFloat, ValidationInfo, field_validator

from megarl.config.schema.fields import OneOrMany, Plugin, Section, Text
from megarl.errors import suggest

_MAY_VOTE = ("env", "truncated", "mismatch")
_TAKEN_NAMES = (*_MAY_VOTE, "prompt", "reward_error", "custom", "mask_sample")


def rule_name(spec: str) -> str:
    """Its function's name; `custom`, which all rules share, if a built-in reason has that name."""
    name = spec.rpartition(":")[2]
    return "custom" if name in _TAKEN_NAMES else name


class MaskConfig(Section):
    overlong_filtering: bool = False
    """Mask responses that ended on a length limit."""
    train_on_loops: bool = False
    """Overlong filtering spares responses that end in a loop, so that they meet their reward."""
    env_flags: bool = True
    """Mask responses for which the environment or the reward function set `mask_sample`."""
    max_logprob_gap: PositiveFloat | None = None
    """Mask rows whose mean engine-against-trainer log-prob gap is larger."""
    rules: Annotated[list[Plugin], OneOrMany] = []
    """Import paths of your own mask rules. Each is a reason, with its function's name."""
    keep_in_baseline: Annotated[list[Text], OneOrMany] = []
    """Rows masked for these reasons alone still vote. From `env`, `truncated`, `mismatch` and your rules."""

    @field_validator("keep_in_baseline")
    @classmethod
    def _check_reasons(cls, names: list[str], info: ValidationInfo) -> list[str]:
        known = [*_MAY_VOTE, *sorted(set(map(rule_name, info.data.get("rules", ()))) - {"custom"})]
        if unknown := [name for name in names if name not in known]:
            hint = suggest(unknown[0], known)
            raise ValueError(f"may hold {', '.join(known)}, but not {', '.join(unknown)}{hint}")
        return names
