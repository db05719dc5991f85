"""Prompts: where they come from, and the order in which a run visits them.

`dataset.load_prompts` reads each source's rows (`formats/`), turns each row into a `Prompt` (`columns.py`),
and refuses rows that would not train as meant (`row_checks.py`). `cursor.py` then orders the prompts,
and `curriculum.py` may choose among them.
"""

from megarl.data.cursor import Position, PromptCursor, TaskMix, fingerprint, fingerprint_of_tasks
from megarl.data.dataset import load_prompts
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
