"""Finds the reward function and the environment, and checks that they can be called."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError
from megarl.plugins import load_plugin

if TYPE_CHECKING:
    from megarl.config import Config
    from megarl.envs.environment import Environment

# By import path, so that only grader processes pay for importing math-verify.
_BUILTINS = {
    "gsm8k": "megarl.envs.maths:gsm8k",
    "math": "megarl.envs.maths:math",
    "arithmetic": "megarl.envs.arithmetic:arithmetic",
}
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def check_plugins(config: Config) -> None:
    """Raises InputError unless the run has a reward function or an environment that it can call."""
    function, environment = config.reward.function, config.rollout.environment
    if not function and not environment:
        choices = ", ".join(_BUILTINS)
        raise InputError(
            f"reward.function: set it ({choices}, module:name or file.py:name), or set rollout.environment"
        )
    if function and function not in _BUILTINS:
        load_reward(function)
    if environment:
        load_environment(environment, config.rollout.environment_args)


def needs_answer(config: Config) -> bool:
    """Whether every prompt must have an answer. A user's own code may do without."""
    return config.reward.function in _BUILTINS


@dataclass(frozen=True)
class Reward:
    """A reward function, with the way to call it."""

    function: Callable[..., Any]
    keywords: list[str] | None  # None: by position

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))

    def __call__(self, *arguments: Any) -> Any:
        if self.keywords is None:
            return self.function(*arguments)
        named = dict(zip(_ARGUMENTS, arguments, strict=True))
        return self.function(**{name: named[name] for name in self.keywords})


def load_reward(spec: str) -> Reward:
    function = load_plugin("reward.function", _BUILTINS.get(spec, spec), _BUILTINS)
    signature = _signature("reward.function", function)
    parameters = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = [name for name in _ARGUMENTS if takes_any or name in parameters]
    if "solution_str" in keywords and not _refusal(signature, **dict.fromkeys(keywords)):
        return Reward(function, keywords)
    # By position, a known name in another's place would silently get the wrong value.
    misplaced = any(name in _ARGUMENTS and _ARGUMENTS.index(name) != i for i, name in enumerate(parameters))
    if not misplaced and not _refusal(signature, *_ARGUMENTS):
        return Reward(function, None)
    raise InputError(
        f"reward.function: {spec} takes ({', '.join(parameters)}), but is called with "
        f"({', '.join(_ARGUMENTS)}): use those names, or four positional parameters"
    )


def load_environment(spec: str, arguments: dict[str, Any]) -> Callable[[], Environment]:
    """What makes a new instance of the environment."""
    key = "rollout.environment"
    cls = load_plugin(key, spec)
    for name, parameters in {
        "reset": ["self", "prompt"],
        "step": ["self", "turn"],
        "close": ["self"],
    }.items():
        method = getattr(cls, name, None)
        if name == "close" and method is None:
            continue
        if not inspect.iscoroutinefunction(method) or _refusal(_signature(key, method), *parameters):
            raise InputError(
                f"{key}: {spec} must be a class with `async def {name}({', '.join(parameters)})`"
            )
    if refusal := _refusal(_signature(key, cls), **arguments):
        raise InputError(f"rollout.environment_args: {spec} cannot be built with them: {refusal}")
    return functools.partial(cls, **arguments)


def _signature(key: str, function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError as error:
        raise InputError(f"{key}: {error}") from error


def _refusal(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> str:
    """Why the signature does not take these arguments; empty if it does."""
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        return str(error)
    return ""
