"""Imports the reward function, and works out from its signature how to call it."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.errors import InputError, suggest
from megarl.rewards import RewardRequest, slime
from megarl.rewards.builtin import BUILTIN_REWARDS
from megarl.utils.plugins import call_error, load_plugin, signature_of, takes_any_keyword

_KEY = "reward.function"
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_BATCH_ARGUMENTS = ("data_sources", "solution_strs", "ground_truths", "extra_infos")
_STEP_ARGUMENTS = ("step", "is_validation")  # these are the same for a whole group


@dataclass(frozen=True)
class RewardFunction:
    """A reward function in any supported form, behind one way of calling it."""

    call: Callable[[Any], Any]  # takes a `RewardRequest`, or a list of them if `takes_group`
    is_async: bool
    takes_group: bool = False


def load_reward(
    spec: str, kwargs: Mapping[str, Any] | None = None, timeout: float = math.inf
) -> RewardFunction:
    """Loads `reward.function` with `reward.kwargs`. Raises InputError if it cannot be called with them.

    A built-in reward may name `timeout`, the seconds after which its grading would be stopped.
    """
    kwargs = dict(kwargs or {})
    builtin = BUILTIN_REWARDS.get(spec)
    function = _import_function(builtin.function if builtin else spec)
    if builtin and builtin.settings:  # its kwargs configure the instance, not each call
        from megarl.rewards.settings import read_settings  # other graders need not import pydantic

        function = function(read_settings(spec, kwargs))
        kwargs = {"timeout": timeout} if "timeout" in signature_of(_KEY, function).parameters else {}
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    signature = signature_of(_KEY, function)
    # Only a function that names these gets them: `**kwargs` may be handed on to one that takes just four.
    step_names = [name for name in _STEP_ARGUMENTS if name in signature.parameters and name not in kwargs]
    if _is_slime_form(signature, step_names):
        return RewardFunction(slime.adapt(function, kwargs, step_names), is_async)
    takes_group = "solution_strs" in signature.parameters
    verl_names = _VERL_BATCH_ARGUMENTS if takes_group else _VERL_ARGUMENTS
    _check_kwargs(spec, signature, verl_names, kwargs)
    positional, keywords = _choose_arguments(spec, signature, verl_names, step_names, kwargs)
    read_argument = _group_argument if takes_group else getattr

    def call(request: Any) -> Any:
        by_position = [read_argument(request, name) for name in positional]
        by_keyword = {name: read_argument(request, name) for name in keywords}
        return function(*by_position, **by_keyword, **kwargs)

    return RewardFunction(call, is_async, takes_group)


def _group_argument(requests: list[RewardRequest], name: str) -> Any:
    if name in _STEP_ARGUMENTS:
        return getattr(requests[0], name)
    field = name.removesuffix("s") if name in _VERL_BATCH_ARGUMENTS else name
    return [getattr(request, field) for request in requests]


def _import_function(spec: str) -> Callable[..., Any]:
    try:
        return load_plugin(_KEY, spec, BUILTIN_REWARDS)
    except InputError as error:
        lacks_slime = isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name == "slime"
        if not lacks_slime:
            raise
    slime.provide_sample_type()
    return load_plugin(_KEY, spec)


def _is_slime_form(signature: inspect.Signature, step_names: list[str]) -> bool:
    """Says whether the function takes `(args, sample)`. One of those two names is enough."""
    names = [name.lstrip("_") for name in signature.parameters]
    if len(names) < 2 or "solution_str" in names or "solution_strs" in names:
        return False
    if call_error(signature, "args", "sample", **dict.fromkeys(step_names)):
        return False
    first = next(iter(signature.parameters.values()))
    return first.kind is not first.VAR_POSITIONAL and (names[0] == "args" or names[1] == "sample")


def _check_kwargs(
    spec: str, signature: inspect.Signature, verl_names: Sequence[str], kwargs: dict[str, Any]
) -> None:
    if reserved := [name for name in kwargs if name in (*verl_names, "messages")]:
        raise InputError(f"reward.kwargs: {', '.join(reserved)} comes with each sample, and cannot be set")
    unknown = [name for name in kwargs if name not in signature.parameters]
    if unknown and not takes_any_keyword(signature):
        hint = suggest(unknown[0], signature.parameters)
        raise InputError(f"reward.kwargs: {spec} does not take {', '.join(unknown)}{hint}")


def _choose_arguments(
    spec: str,
    signature: inspect.Signature,
    verl_names: Sequence[str],
    step_names: list[str],
    kwargs: dict[str, Any],
) -> tuple[list[str], list[str]]:
    """Returns which arguments are passed by position, and which by keyword."""
    parameters = signature.parameters
    named = ["messages", *step_names] if "messages" in parameters else step_names
    keywords = [name for name in verl_names if takes_any_keyword(signature) or name in parameters] + named
    _, solution_name, *_ = verl_names
    if solution_name in keywords and not call_error(signature, **dict.fromkeys(keywords), **kwargs):
        return [], keywords
    # Passed by position, one of verl's names in another's place would silently get the wrong value.
    is_misplaced = any(
        name in verl_names and verl_names.index(name) != position for position, name in enumerate(parameters)
    )
    if not is_misplaced:
        for keywords in (named, []):
            if not call_error(signature, *verl_names, **dict.fromkeys(keywords), **kwargs):
                return list(verl_names), keywords
    raise InputError(
        f"{_KEY}: {spec} takes ({', '.join(parameters)}), but is called with "
        f"({', '.join([*verl_names, *named, *kwargs])}): use those names, four positional parameters "
        "or slime's (args, sample), and give any other parameter in reward.kwargs"
    )
