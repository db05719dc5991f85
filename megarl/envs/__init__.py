"""Rewards, graders and multi-turn environments. Nothing here imports torch or transformers."""

from megarl.envs.environment import Environment, Step, Turn
from megarl.envs.loading import check_plugins, needs_answer

__all__ = ["Environment", "Step", "Turn", "check_plugins", "needs_answer"]
