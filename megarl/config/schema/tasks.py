"""Which keys a task may set, and how they are named."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.errors import InputError

SECTIONS = ("data", "reward", "rollout")
# The rest of `rollout` is the whole run's: its engines, its schedule, the distribution that it samples from.
ROLLOUT_KEYS = (
    "max_new_tokens",
    "stop",
    "keep_stop_tokens",
    "environment",
    "environment_args",
    "max_turns",
    "agent",
    "agent_args",
    "max_episodes",
    "tool_call_parser",
    "reasoning_parser",
)
_WITHIN_A_TASK = re.compile(r"tasks\.[^.]+\.")


def task_may_set(key: str) -> bool:
    section, _, name = key.partition(".")
    return name in ROLLOUT_KEYS if section == "rollout" else section in SECTIONS


def split_task_key(key: str) -> tuple[str, str]:
    """`tasks.a.data.train` gives `tasks.a.` and `data.train`. A key outside a task has no first part."""
    prefix = _WITHIN_A_TASK.match(key)
    return (prefix[0], key[prefix.end() :]) if prefix else ("", key)


def task_prefix(task: str) -> str:
    return f"tasks.{task}." if task else ""


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    """Says which task a refusal is about. The code that checks a task's config sees a whole run's."""
    try:
        yield
    except InputError as error:
        if not task:
            raise
        is_about_a_key = re.match(rf"({'|'.join(SECTIONS)})\.\w", str(error))
        raise InputError(f"tasks.{task}{'.' if is_about_a_key else ': '}{error}") from None
