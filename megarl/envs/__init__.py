"""Rewards, graders, environments and agents. Nothing here imports torch or transformers."""

from megarl.envs.checks import check_plugins, needs_answer
from megarl.envs.environment import Environment, Step, ToolCall, Turn
from megarl.envs.loading import BUILTIN_REWARDS

__all__ = [
    "BUILTIN_REWARDS",
    "Environment",
    "Step",
    "ToolCall",
    "Turn",
    "check_plugins",
    "needs_answer",
]
