"""Rewards, graders and multi-turn environments. Nothing here imports torch or transformers."""

from megarl.envs.checks import check_plugins, check_prompts, needs_answer
from megarl.envs.environment import Environment, Step, Turn
from megarl.envs.loading import BUILTIN_REWARDS

__all__ = ["BUILTIN_REWARDS", "Environment", "Step", "Turn", "check_plugins", "check_prompts", "needs_answer"]
