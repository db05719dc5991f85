"""Calls a reward function that was written for slime: `async def reward(args, sample)`."""

import argparse
import enum
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from megarl.rewards.request import Context, Request

_TYPES_MODULE = "slime.utils.types"


@dataclass
class Sample:
    """The fields of slime's sample that its reward functions use."""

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
    vars(sys.modules[_TYPES_MODULE])["Sample"] = Sample


def adapt(function: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[[Request], Any]:
    args = _Args(**{"reward_key": None} | kwargs)

    async def when_done(pending: Awaitable[Any], sample: Sample) -> Any:
        return _result(await pending, sample, args.reward_key)

    def call(request: Request) -> Any:
        sample = _sample(request)
        result = function(args, sample)
        if inspect.isawaitable(result):
            return when_done(result, sample)
        return _result(result, sample, args.reward_key)

    return call


def _sample(request: Request) -> Sample:
    # The class that the function's file has imported, since many check it with isinstance.
    cls = getattr(sys.modules.get(_TYPES_MODULE), "Sample", Sample)
    context = request.context or Context()
    return cls(
        index=context.prompt_index,
        prompt=context.prompt_text,
        tokens=context.tokens,
        response=request.solution_str,
        response_length=len(context.response_mask),
        label=request.ground_truth,
        loss_mask=[int(sampled) for sampled in context.response_mask],
        status=cls.Status.TRUNCATED if request.extra_info.get("truncated") else cls.Status.COMPLETED,
        metadata=request.extra_info,
    )


def _result(result: Any, sample: Sample, reward_key: str | None) -> Any:
    if reward_key and isinstance(result, Mapping):
        result = {**result, "score": result[reward_key]}
    if not getattr(sample, "remove_sample", False):
        return result
    return {**(result if isinstance(result, Mapping) else {"score": result}), "mask_sample": True}
