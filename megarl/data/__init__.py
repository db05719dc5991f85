"""Prompts: where they come from, and the order in which a run visits them."""

from megarl.data.cursor import PromptCursor, fingerprint
from megarl.data.load import load_prompts
from megarl.data.prompt import Message, Prompt

__all__ = ["Message", "Prompt", "PromptCursor", "fingerprint", "load_prompts"]
