"""Checks the reward function, environment and agent before any worker starts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megarl.errors import InputError
from megarl.rewards.functions import BUILTIN_REWARDS, load_reward
from megarl.rollout.agents.agent_host import load_agent
from megarl.rollout.environments.environment_host import load_environment

if TYPE_CHECKING:
    from megarl.config import Config


def check_plugins(config: Config) -> None:
    """Raises InputError if the config names none of the three, or one that cannot be loaded and called."""
    function = config.reward.function
    kwargs = config.reward.kwargs
    if not function and not config.rollout.has_turns:
        choices = ", ".join(BUILTIN_REWARDS)
        raise InputError(
            f"reward.function: set it ({choices}, module:name or file.py:name), "
            "or set rollout.environment or rollout.agent"
        )
    if function == "judge":
        from megarl.rewards.judge_settings import check_judge

        check_judge(config)
    elif function and function not in BUILTIN_REWARDS:
        load_reward(function, kwargs)
    elif kwargs:
        reason = f"{function} takes none" if function else "there is no reward.function to take them"
        raise InputError(f"reward.kwargs: has {', '.join(kwargs)}, but {reason}")
    if config.rollout.environment:
        load_environment(config.rollout.environment, config.rollout.environment_args)
    if config.rollout.agent:
        load_agent(config.rollout.agent, config.rollout.agent_args)


def needs_answer(config: Config) -> bool:
    """Says whether every prompt must have an answer. A judge, or a user's own code, may do without."""
    return config.reward.function in BUILTIN_REWARDS and config.reward.function != "judge"
