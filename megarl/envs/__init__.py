"""The protocol that a multi-turn environment implements."""

from megarl.envs.environment import Environment, Step, ToolCall, Turn

__all__ = ["Environment", "Step", "ToolCall", "Turn"]
