"""Splits a turn of the model into its reasoning, its content and its tool calls."""

from megarl.rollout.parser.turn_parser import ParsedTurn, TurnParser

__all__ = ["ParsedTurn", "TurnParser"]
