"""Calls a reward function that was written for slime: `async def reward(args, sample)`."""

import argparse
import enum
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from megarl.rewards import RewardRequest

_TYPES_MODULE = "slime.utils.types"


@dataclass
class SlimeSample:
    """Stands in for slime's `Sample`, with the fields that reward functions use."""

    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    index: int | None = None
    prompt: str = ""
    tokens: list[int] = field(default_factory=list)
    response: str = ""
    response_length: int = 0
    label: Any = None
    reward: Any = None
    loss_mask: list[int] | None = None
    status: Status = Status.PENDING
    metadata: dict[str, Any] = field(default_factory=dict)
    remove_sample: bool = False


class _Args(argparse.Namespace):
    """Stands in for slime's command-line arguments, with the entries of `reward.kwargs`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args has no {name}; set reward.kwargs.{name}")


def provide_sample_type() -> None:
    """Lets a file import `Sample` from slime, as most do, where slime is not installed."""
    for name in ("slime", "slime.utils", _TYPES_MODULE):
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = []
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    vars(sys.modules[_TYPES_MODULE])["Sample"] = SlimeSample


def adapt(
    function: Callable[..., Any], kwargs: dict[str, Any], keywords: list[str]
) -> Callable[[RewardRequest], Any]:
    """Wraps a function of `(args, sample)` so that it takes a request and returns a result in verl's form.

    `keywords` are the fields of a request that the function also takes, by name.
    """
    args = _Args(**{"reward_key": None} | kwargs)

    async def await_result(pending: Awaitable[Any], sample: SlimeSample) -> Any:
        return _convert_result(await pending, sample, args.reward_key)

    def call(request: RewardRequest) -> Any:
        sample = _make_sample(request)
        result = function(args, sample, **{name: getattr(request, name) for name in keywords})
        if inspect.isawaitable(result):
            return await_result(result, sample)
        return _convert_result(result, sample, args.reward_key)

    return call


def _make_sample(request: RewardRequest) -> SlimeSample:
    # If slime is installed, use its own class, since many functions check the sample with isinstance.
    cls = getattr(sys.modules.get(_TYPES_MODULE), "Sample", SlimeSample)
    return cls(
        index=request.prompt_index,
        prompt=request.prompt_text,
        tokens=request.tokens,
        response=request.solution_str,
        response_length=len(request.response_mask),
        label=request.ground_truth,
        loss_mask=[int(sampled) for sampled in request.response_mask],
        status=cls.Status.TRUNCATED if request.extra_info.get("truncated") else cls.Status.COMPLETED,
        metadata=request.extra_info,
    )


def _convert_result(result: Any, sample: SlimeSample, reward_key: str | None) -> Any:
    if reward_key and isinstance(result, Mapping):
        result = {**result, "score": result[reward_key]}
    if not getattr(sample, "remove_sample", False):
        return result
    if not isinstance(result, Mapping):
        result = {"score": result}
    return {**result, "mask_sample": True}
