"""Prompts: where they come from, and the order in which a run visits them."""

from megarl.data.cursor import Position, PromptCursor, fingerprint, fingerprint_of_tasks
from megarl.data.dataset import load_prompts
from megarl.data.mix import TaskMix
from megarl.data.prompt import Prompt

__all__ = [
    "Position",
    "Prompt",
    "PromptCursor",
    "TaskMix",
    "fingerprint",
    "fingerprint_of_tasks",
    "load_prompts",
]
