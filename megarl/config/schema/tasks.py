"""The section `tasks`. A task is a kind of prompt with its own data, reward or length limit.

A task repeats some sections of the config, and its keys override the top level's for its prompts.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import NonNegativeFloat, SerializationInfo, field_serializer

from megarl.config.schema.data import DataConfig
from megarl.config.schema.reward import RewardConfig
from megarl.config.schema.rollout import RolloutConfig
from megarl.config.schema.section import Resume, Section
from megarl.config.schema.validation import ValidationConfig
from megarl.errors import InputError

_TASK_PREFIX = re.compile(r"tasks\.[^.]+\.")


class TaskConfig(Section):
    weight: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 1.0
    """The task's share of each step's prompts is this divided by the sum of all weights. With 0, the task is
    only validated."""
    data: DataConfig = DataConfig()
    """Keys of `data` that override the top level's for this task."""
    reward: RewardConfig = RewardConfig()
    """Keys of `reward` that override the top level's for this task."""
    rollout: RolloutConfig = RolloutConfig()
    """Keys of `rollout` that override the top level's for this task. All tasks share the engines, the
    schedule and the sampling distribution."""
    validation: ValidationConfig = ValidationConfig()
    """Keys of `validation` that override the top level's for this task. All tasks are validated together."""

    def own_keys(self, section: str) -> dict[str, Any]:
        """Returns the keys of a section that this task sets. It inherits the others from the top level."""
        keys = getattr(self, section)
        return {name: value for name, value in keys if name in keys.model_fields_set}

    @field_serializer("data", "reward", "rollout", "validation")
    def _store_only_own_keys(self, section: Section, info: SerializationInfo) -> dict[str, Any]:
        return section.model_dump(mode=info.mode, exclude_unset=True)


TASK_SECTIONS = tuple(name for name, value in TaskConfig() if isinstance(value, Section))


def split_task_key(key: str) -> tuple[str, str]:
    """Splits `tasks.a.data.train` into `tasks.a.` and `data.train`. Outside a task, the prefix is empty."""
    prefix = _TASK_PREFIX.match(key)
    return (prefix[0], key[prefix.end() :]) if prefix else ("", key)


def task_prefix(task: str) -> str:
    return f"tasks.{task}." if task else ""


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    """Makes an InputError name the task: one about `data.train` becomes one about `tasks.NAME.data.train`.

    The code that reads a task's data or loads its reward gets `Config.for_task`, and knows nothing of tasks.
    """
    try:
        yield
    except InputError as error:
        if not task:
            raise
        if error.key and error.key.partition(".")[0] in TASK_SECTIONS:
            raise error.with_key(task_prefix(task) + error.key) from None
        raise InputError(f"tasks.{task}: {error}") from None
