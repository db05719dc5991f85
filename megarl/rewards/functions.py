"""Imports the reward function, and works out from its signature how to call it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megarl.errors import InputError, suggest
from megarl.rewards import RewardRequest, slime
from megarl.rewards.builtin import BUILTIN_REWARDS
from megarl.utils.plugins import call_error, load_plugin, signature_of, takes_any_keyword

_KEY = "reward.function"
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class RewardFunction:
    """A reward function in any supported form, behind one way of calling it."""

    call: Callable[[RewardRequest], Any]
    is_async: bool


def load_reward(spec: str, kwargs: Mapping[str, Any] | None = None) -> RewardFunction:
    """Loads `reward.function` with `reward.kwargs`. Raises InputError if it cannot be called with them."""
    kwargs = dict(kwargs or {})
    builtin = BUILTIN_REWARDS.get(spec)
    function = _import_function(builtin.function if builtin else spec)
    if builtin and builtin.settings:  # its kwargs configure the instance, not each call
        from megarl.rewards.settings import read_settings  # other graders need not import pydantic

        function = function(read_settings(spec, kwargs))
        kwargs = {}
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    signature = signature_of(_KEY, function)
    if _is_slime_form(signature):
        return RewardFunction(slime.adapt(function, kwargs), is_async)
    _check_kwargs(spec, signature, kwargs)
    positional, keywords = _choose_arguments(spec, signature, kwargs)

    def call(request: RewardRequest) -> Any:
        by_position = [getattr(request, name) for name in positional]
        by_keyword = {name: getattr(request, name) for name in keywords}
        return function(*by_position, **by_keyword, **kwargs)

    return RewardFunction(call, is_async)


def _import_function(spec: str) -> Callable[..., Any]:
    try:
        return load_plugin(_KEY, spec, BUILTIN_REWARDS)
    except InputError as error:
        lacks_slime = isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "slime"
        if not lacks_slime:
            raise
    slime.provide_sample_type()
    return load_plugin(_KEY, spec)


def _is_slime_form(signature: inspect.Signature) -> bool:
    """Says whether the function takes `(args, sample)`. One of those two names is enough."""
    names = [name.lstrip("_") for name in signature.parameters]
    if len(names) < 2 or "solution_str" in names or call_error(signature, "args", "sample"):
        return False
    first = next(iter(signature.parameters.values()))
    return first.kind is not first.VAR_POSITIONAL and (names[0] == "args" or names[1] == "sample")


def _check_kwargs(spec: str, signature: inspect.Signature, kwargs: dict[str, Any]) -> None:
    if reserved := [name for name in kwargs if name in (*_VERL_ARGUMENTS, "messages")]:
        raise InputError(f"reward.kwargs: {', '.join(reserved)} comes with each sample, and cannot be set")
    unknown = [name for name in kwargs if name not in signature.parameters]
    if unknown and not takes_any_keyword(signature):
        hint = suggest(unknown[0], signature.parameters)
        raise InputError(f"reward.kwargs: {spec} does not take {', '.join(unknown)}{hint}")


def _choose_arguments(
    spec: str, signature: inspect.Signature, kwargs: dict[str, Any]
) -> tuple[list[str], list[str]]:
    """Returns which fields of a request are passed by position, and which by keyword."""
    parameters = signature.parameters
    # Only a function that names `messages` gets it: `**kwargs` may be handed on to one that takes just four.
    messages = ["messages"] if "messages" in parameters else []
    keywords = [name for name in _VERL_ARGUMENTS if takes_any_keyword(signature) or name in parameters]
    keywords += messages
    if "solution_str" in keywords and not call_error(signature, **dict.fromkeys(keywords), **kwargs):
        return [], keywords
    # Passed by position, one of verl's names in another's place would silently get the wrong value.
    is_misplaced = any(
        name in _VERL_ARGUMENTS and _VERL_ARGUMENTS.index(name) != position
        for position, name in enumerate(parameters)
    )
    if not is_misplaced:
        for keywords in (messages, []):
            if not call_error(signature, *_VERL_ARGUMENTS, **dict.fromkeys(keywords), **kwargs):
                return list(_VERL_ARGUMENTS), keywords
    raise InputError(
        f"{_KEY}: {spec} takes ({', '.join(parameters)}), but is called with "
        f"({', '.join([*_VERL_ARGUMENTS, *messages, *kwargs])}): use those names, four positional parameters "
        "or slime's (args, sample), and give any other parameter in reward.kwargs"
    )
