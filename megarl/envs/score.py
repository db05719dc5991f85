"""One form for whatever a reward function or an environment gives."""

import math
import reprlib
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_RESERVED = ("score", "mean")
_MAX_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class Score:
    reward: float = 0.0
    components: dict[str, float] = field(default_factory=dict)
    mask_sample: bool = False
    error: str = ""

    def __add__(self, other: "Score") -> "Score":
        mask_sample = self.mask_sample or other.mask_sample
        if error := self.error or other.error:
            return Score(math.nan, {}, mask_sample, error)
        sums = {name: self.components.get(name, 0.0) + value for name, value in other.components.items()}
        return Score(self.reward + other.reward, self.components | sums, mask_sample)


def failure(cause: str | BaseException) -> Score:
    """The score of a sample that could not be graded. NaN, because a failure is not a reward of 0."""
    if isinstance(cause, BaseException):
        text = "".join(traceback.format_exception(cause, limit=-3, chain=False)).strip()
        half = _MAX_ERROR_CHARACTERS // 2
        cause = text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"
    return Score(math.nan, error=cause)


def make_score(reward: Any, extras: Mapping[str, Any], mask_sample: Any) -> Score:
    """Keeps the numeric extras as components."""
    flag, number = bool(mask_sample), _finite(reward)
    components = {str(name): value for name in extras if (value := _finite(extras[name])) is not None}
    if number is None:
        return Score(math.nan, {}, flag, f"the reward is {reprlib.repr(reward)}, not a finite number")
    for name in components.keys() & _RESERVED:
        return Score(math.nan, {}, flag, f"{name!r} is reserved, and cannot name a reward component")
    return Score(number, components, flag)


def read_result(result: Any) -> Score:
    """The score in a reward function's return value."""
    if not isinstance(result, Mapping):
        return make_score(result, {}, False)
    if "score" not in result:
        return failure(f"the reward function returned no 'score', only {list(result)}")
    top, nested = dict(result), _section(result, "extra_info")
    reward = top.pop("score")
    places = [top, nested, _section(top, "instance_config"), _section(nested, "instance_config")]
    flags = [place.pop("mask_sample", False) for place in places]
    return make_score(reward, nested | top, any(flags))


def _section(result: Mapping[str, Any], name: str) -> dict[str, Any]:
    return dict(result[name]) if isinstance(result.get(name), Mapping) else {}


def _finite(value: Any) -> float | None:
    """Takes numpy's and torch's scalars too, but not text that looks like a number."""
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None
