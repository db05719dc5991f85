"""The section `reward`: how responses are graded."""

from typing import Annotated

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.section import Plugin, PluginArguments, Resume, Section, Trait, UnitInterval

_CONNECTION_SETTINGS = ("base_url", "api_key_env", "max_concurrency", "retries", "sandbox_fusion_url")


class RewardConfig(Section):
    function: Annotated[Plugin | None, Resume.ADJUSTABLE, Trait.PER_TASK] = None
    """The reward function: `gsm8k`, `math`, `arithmetic`, `code`, `judge`, `reward_model`, or your own as
    `module:name` or `file.py:name`."""
    kwargs: PluginArguments = {}
    """Keyword arguments for the reward function. A built-in one takes its settings from here."""
    special_tokens: Annotated[bool, Resume.ADJUSTABLE, Trait.PER_TASK] = False
    """Keep special tokens in the text that reward functions and environments receive."""
    timeout: Annotated[PositiveFloat | None, Resume.FREE, Trait.PER_TASK] = None
    """The seconds that one grading may take (30 if unset, or 120 for `code`), and that an environment or
    agent may take between two turns (600 if unset)."""
    workers: Annotated[PositiveInt, Resume.FREE, Trait.PER_TASK] = 2
    """The number of processes that run the reward function, for each engine."""
    max_error_fraction: Annotated[UnitInterval | None, Resume.FREE, Trait.PER_TASK] = None
    """The run stops if more than this fraction of a step's gradings fail. If unset, it stops above 0.9 in one
    step, or above 0.2 in three steps in a row."""
    overlong_buffer: Annotated[NonNegativeInt, Resume.ADJUSTABLE, Trait.PER_TASK] = 0
    """DAPO's soft length penalty rises over this many tokens before `rollout.max_new_tokens`. 0 turns it
    off."""
    overlong_penalty: Annotated[NonNegativeFloat, Resume.ADJUSTABLE, Trait.PER_TASK] = 1.0
    """The soft length penalty of a response that reaches `rollout.max_new_tokens`."""

    @property
    def turn_timeout(self) -> float:
        # Tools run tests and start containers. A short limit would mask the episodes that call many tools.
        return self.timeout or 600.0

    @property
    def kwargs_that_affect_rewards(self) -> dict[str, object]:
        """`kwargs`, without those that only say how to reach a built-in reward's server."""
        is_own_function = ":" in (self.function or "")
        ignored = () if is_own_function else _CONNECTION_SETTINGS
        return {name: value for name, value in self.kwargs.items() if name not in ignored}
