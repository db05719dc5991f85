"""The section `mask`: which samples are left out of the loss."""

from typing import Annotated

from pydantic import PositiveFloat, ValidationInfo, field_validator

from megarl.config.schema.section import OneOrMany, Plugin, Resume, Section, Text
from megarl.errors import suggest

_REASONS_ALLOWED_IN_BASELINE = ("env", "truncated", "out_of_turns", "mismatch")
_RESERVED_NAMES = (*_REASONS_ALLOWED_IN_BASELINE, "prompt", "reward_error", "custom", "mask_sample")


def rule_name(spec: str) -> str:
    """Returns the mask reason of a user's rule: its function's name, or `custom` if that name is reserved."""
    name = spec.rpartition(":")[2]
    return "custom" if name in _RESERVED_NAMES else name


class MaskConfig(Section):
    overlong_filtering: Annotated[bool, Resume.ADJUSTABLE] = False
    """DAPO's overlong filtering: mask responses that were truncated by a length limit."""
    train_on_loops: Annotated[bool, Resume.ADJUSTABLE] = False
    """Exempt responses that end in a repetition loop from overlong filtering, so that they train with the
    reward that they earned."""
    turn_limit_filtering: Annotated[bool, Resume.ADJUSTABLE] = False
    """Mask episodes that ran out of turns: at `rollout.max_turns`, the agent asked for another, or the
    environment still returned an observation."""
    env_flags: Annotated[bool, Resume.ADJUSTABLE] = True
    """Mask samples for which the environment or the reward function set `mask_sample`."""
    max_logprob_gap: Annotated[PositiveFloat | None, Resume.ADJUSTABLE] = None
    """Mask samples whose log-probs in the engine and in the trainer differ by more than this, on average."""
    rules: Annotated[list[Plugin], OneOrMany, Resume.ADJUSTABLE] = []
    """Your own mask rules, as `module:name` or `file.py:name`. Each function's name becomes a mask reason."""
    keep_in_baseline: Annotated[list[Text], OneOrMany, Resume.ADJUSTABLE] = []
    """Samples that are masked only for these reasons still count in their group's baseline. Choose from
    `env`, `truncated`, `out_of_turns`, `mismatch` and the names of your rules."""

    @field_validator("keep_in_baseline")
    @classmethod
    def _check_reasons(cls, names: list[str], info: ValidationInfo) -> list[str]:
        rule_names = {rule_name(spec) for spec in info.data.get("rules", ())} - {"custom"}
        known = [*_REASONS_ALLOWED_IN_BASELINE, *sorted(rule_names)]
        if unknown := [name for name in names if name not in known]:
            hint = suggest(unknown[0], known)
            raise ValueError(f"may hold {', '.join(known)}, but not {', '.join(unknown)}{hint}")
        return names
