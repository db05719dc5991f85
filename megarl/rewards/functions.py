"""Finds the reward function, the environment and the agent, and checks that they can be called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megarl.errors import InputError, suggest
from megarl.rewards import slime
from megarl.rewards.request import Context, Request
from megarl.utils.plugins import call_error, load_plugin, signature_of, takes_any_keyword

# By import path, so that only grader processes pay for importing math-verify or openai.
BUILTIN_REWARDS = {
    "gsm8k": "megarl.rewards.math:gsm8k",
    "math": "megarl.rewards.math:math",
    "arithmetic": "megarl.rewards.math.arithmetic:arithmetic",
    "judge": "megarl.rewards.judge:Judge",
}
_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Reward:
    """A reward function of any form, called with the fields of a `Request`."""

    call: Callable[[Request], Any]
    is_async: bool

    def __call__(self, *fields: Any) -> Any:
        return self.call(Request(*fields))


def load_reward(spec: str, kwargs: Mapping[str, Any] | None = None) -> Reward:
    kwargs = dict(kwargs or {})
    function = _import_reward(BUILTIN_REWARDS.get(spec, spec))
    if spec == "judge":
        function, kwargs = function(kwargs), {}
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    signature = signature_of("reward.function", function)
    if _takes_args_and_sample(signature):
        return Reward(slime.adapt(function, kwargs), is_async)
    _check_kwargs(spec, signature, kwargs)
    positional, keywords = _how_to_call(spec, signature, kwargs)

    def call(request: Request) -> Any:
        values = request._asdict() | {"messages": (request.context or Context()).messages}
        named = {name: values[name] for name in keywords}
        return function(*(values[name] for name in positional), **named, **kwargs)

    return Reward(call, is_async)


def _import_reward(spec: str) -> Callable[..., Any]:
    try:
        return load_plugin("reward.function", spec, BUILTIN_REWARDS)
    except InputError as error:
        if not (isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "slime"):
            raise
    slime.provide_sample_type()
    return load_plugin("reward.function", spec)


def _takes_args_and_sample(signature: inspect.Signature) -> bool:
    names = [name.lstrip("_") for name in signature.parameters]
    if len(names) < 2 or "solution_str" in names or call_error(signature, "args", "sample"):
        return False
    first = next(iter(signature.parameters.values()))
    return first.kind is not first.VAR_POSITIONAL and (names[0] == "args" or names[1] == "sample")


def _check_kwargs(spec: str, signature: inspect.Signature, kwargs: dict[str, Any]) -> None:
    if taken := [name for name in kwargs if name in (*_ARGUMENTS, "messages")]:
        raise InputError(f"reward.kwargs: {', '.join(taken)} comes with each sample, and cannot be set")
    unknown = [name for name in kwargs if name not in signature.parameters]
    if unknown and not takes_any_keyword(signature):
        hint = suggest(unknown[0], signature.parameters)
        raise InputError(f"reward.kwargs: {spec} does not take {', '.join(unknown)}{hint}")


def _how_to_call(
    spec: str, signature: inspect.Signature, kwargs: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """The arguments that go by position, and those that go by keyword."""
    parameters = signature.parameters
    keywords = [name for name in _ARGUMENTS if takes_any_keyword(signature) or name in parameters]
    # Only to those that name it: a function may hand its `**kwargs` on to one that takes just the four.
    messages = ["messages"] if "messages" in parameters else []
    if "solution_str" in keywords and not call_error(
        signature, **dict.fromkeys(keywords + messages), **kwargs
    ):
        return [], keywords + messages
    # By position, a known name in another's place would silently get the wrong value.
    misplaced = any(name in _ARGUMENTS and _ARGUMENTS.index(name) != i for i, name in enumerate(parameters))
    if not misplaced:
        for extra in (messages, []):
            if not call_error(signature, *_ARGUMENTS, **dict.fromkeys(extra), **kwargs):
                return list(_ARGUMENTS), extra
    raise InputError(
        f"reward.function: {spec} takes ({', '.join(parameters)}), but is called with "
        f"({', '.join([*_ARGUMENTS, *messages, *kwargs])}): use those names, four positional parameters or "
        "slime's (args, sample), and give any other parameter in reward.kwargs"
    )
