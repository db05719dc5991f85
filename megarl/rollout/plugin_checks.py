"""Checks the reward function, environment and agent before any worker starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megarl.data.dataset import PromptDataset, load_prompts
from megarl.data.row_checks import RowConsumers
from megarl.errors import InputError
from megarl.rewards.builtin import BUILTIN_REWARDS
from megarl.rewards.functions import load_reward
from megarl.rewards.settings import read_settings
from megarl.rollout.agents.agent_host import load_agent
from megarl.rollout.environments.environment_host import load_environment

if TYPE_CHECKING:
    from megarl.chat.images import ImageStore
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
    if function in BUILTIN_REWARDS:
        read_settings(function, kwargs).check(config)
    elif function:
        load_reward(function, kwargs)
    elif kwargs:
        raise InputError(
            f"reward.kwargs: has {', '.join(kwargs)}, but there is no reward.function to take them"
        )
    if config.rollout.environment:
        load_environment(config.rollout.environment, config.rollout.environment_args)
    if config.rollout.agent:
        load_agent(config.rollout.agent, config.rollout.agent_args)


def load_checked_prompts(
    config: Config, key: str, files: Sequence[str], images: ImageStore | None = None
) -> PromptDataset:
    """Reads the files that `key` names, and refuses a row that the reward function could not grade."""
    return load_prompts(
        files,
        config.data,
        key=key,
        require_answer=needs_answer(config),
        consumers=row_consumers(config),
        images=images,
    )


def needs_answer(config: Config) -> bool:
    """Says whether every prompt must have an answer. A judge, or a user's own code, may do without."""
    builtin = BUILTIN_REWARDS.get(config.reward.function or "")
    return builtin is not None and builtin.needs_answer


def row_consumers(config: Config) -> RowConsumers:
    """Says what the reward function, environment and agent need of the rows of a data file."""
    function = config.reward.function
    builtin = BUILTIN_REWARDS.get(function or "")
    return RowConsumers(
        maths_grader=function if builtin and builtin.answer_is_formula else None,
        check_answer=read_settings(function, config.reward.kwargs).check_answer,
        answer_is_tests=builtin is not None and builtin.answer_is_tests,
        has_own_reward=function is not None and builtin is None,
        has_turns=config.rollout.has_turns,
    )
