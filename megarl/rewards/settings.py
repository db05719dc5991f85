"""A built-in reward's settings, which are its `reward.kwargs`, and the checks and limits that follow."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from megarl.config.schema.tasks import naming_task
from megarl.errors import InputError, suggest
from megarl.rewards.builtin import BUILTIN_REWARDS

if TYPE_CHECKING:
    from megarl.config import Config


class RewardSettings(BaseModel):
    """A subclass declares each setting as a field. This class itself serves every reward that has none.

    On the controller, a text may still be a reference such as `${oc.env:NAME}`. Graders get its value.
    """

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls, reward: str, kwargs: Mapping[str, Any]) -> Self:
        """Validates `reward.kwargs`. No error quotes a value, which could be a misplaced API key."""
        known = cls.model_fields
        if unknown := [name for name in kwargs if name not in known]:
            if not known:
                raise InputError(f"reward.kwargs: has {', '.join(unknown)}, but {reward} takes none")
            hint = suggest(unknown[0], known) or f"; it has {', '.join(known)}"
            raise InputError(f"reward.kwargs: the {reward} reward has no setting {', '.join(unknown)}{hint}")
        try:
            return cls(**{name: value for name, value in kwargs.items() if value is not None})
        except ValidationError as error:
            raise InputError("; ".join(_describe(reward, detail) for detail in error.errors())) from None

    def check(self, config: Config) -> None:
        """Raises InputError if the reward cannot work in this run. It is called before any worker starts."""

    def check_node(self, config: Config) -> None:
        """Raises InputError if the reward cannot work on this node. It is called on each that will grade."""

    def check_answer(self, answer: Any, extra_info: dict[str, Any]) -> None:
        """Raises ValueError, with the cause, if no response could be graded against this row's answer."""

    def jobs_per_engine(self, config: Config) -> int | None:
        """Returns the most samples that one engine's graders may grade at once, or None for no limit."""
        return None

    def default_timeout(self) -> float:
        """Returns the seconds that one grading may take if `reward.timeout` is unset."""
        return 30.0

    def timeout(self, config: Config) -> float:
        return config.reward.timeout or self.default_timeout()


def read_settings(function: str | None, kwargs: Mapping[str, Any]) -> RewardSettings:
    """Returns a built-in reward's settings. A user's own function takes `kwargs` itself, and has none."""
    if function not in BUILTIN_REWARDS:
        return RewardSettings()
    path = BUILTIN_REWARDS[function].settings
    settings_class: type[RewardSettings] = pkgutil.resolve_name(path) if path else RewardSettings
    return settings_class.read(function, kwargs)


def check_node(config: Config) -> None:
    """Raises InputError if this node cannot grade for one of the run's tasks."""
    for task, task_config in config.task_configs.items():
        with naming_task(task):
            read_settings(task_config.reward.function, task_config.reward.kwargs).check_node(task_config)


def _describe(reward: str, detail: Any) -> str:
    problem = f"the {reward} reward needs it" if detail["type"] == "missing" else detail["msg"]
    key = ".".join(["reward.kwargs", *detail["loc"][:1]])
    return f"{key}: {problem.removeprefix('Value error, ')}"
