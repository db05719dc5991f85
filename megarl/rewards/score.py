"""One form for whatever a reward function or an environment gives."""

import math
import re
import reprlib
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.chat.messages import MessageError
from megarl.rewards.info import fit_info
from megarl.utils.credentials import redact

_RESERVED = ("score", "mean")
_MAX_ERROR_CHARACTERS = 2000
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # tabs and newlines stay
_MAX_REWARD = 1e30  # advantages and returns reach the trainers as float32
_MAX_COMPONENTS = 256  # each becomes a column of the whole batch, and a metric


class GradingError(ValueError):
    """A failure that its message explains, so that no traceback is shown."""


@dataclass(frozen=True)
class Score:
    reward: float = 0.0
    components: dict[str, float] = field(default_factory=dict)
    mask_sample: bool = False
    error: str = ""
    info: dict[str, Any] = field(default_factory=dict, compare=False)  # for people: it changes no result

    def __add__(self, other: "Score") -> "Score":
        mask_sample, info = self.mask_sample or other.mask_sample, fit_info(self.info | other.info)
        if error := self.error or other.error:
            return Score(math.nan, {}, mask_sample, error, info)
        sums = {name: self.components.get(name, 0.0) + value for name, value in other.components.items()}
        return Score(self.reward + other.reward, self.components | sums, mask_sample, info=info)


def failure(cause: str | BaseException) -> Score:
    """The score of a sample that could not be graded. NaN, because a failure is not a reward of 0."""
    if isinstance(cause, str | GradingError | MessageError):
        text = str(cause)
    else:
        text = "".join(traceback.format_exception(cause, limit=-3, chain=False)).strip()
    text = _storable(redact(text))
    half = _MAX_ERROR_CHARACTERS // 2
    return Score(math.nan, error=text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}")


def make_score(reward: Any, extras: Mapping[str, Any], *mask_flags: Any) -> Score:
    """Keeps the numeric extras as components, and the others as info."""
    numbers = {name: _number(value) for name, value in extras.items()}
    components = {_storable(name): n for name, n in numbers.items() if n is not None and math.isfinite(n)}
    info = fit_info({name: extras[name] for name, number in numbers.items() if number is None})
    mask_sample = any(_number(flag) == 1 for flag in mask_flags)
    if fault := _reward_fault(reward) or _flag_fault(mask_flags) or _components_fault(components):
        return replace(failure(fault), mask_sample=mask_sample, info=info)
    return Score(float(reward), components, mask_sample, info=info)


def read_result(result: Any) -> Score:
    """The score in a reward function's return value."""
    if not isinstance(result, Mapping):
        return make_score(result, {})
    if "score" not in result:
        return failure(f"the reward function returned no 'score', only {reprlib.repr(list(result))}")
    top = dict(result)
    reward, nested = top.pop("score"), _pop_section(top, "extra_info")
    configs = [_pop_section(place, "instance_config") for place in (nested, top)]
    flags = [place.pop("mask_sample", None) for place in (top, nested, *configs)]
    config = configs[0] | configs[1]
    return make_score(reward, nested | top | ({"instance_config": config} if config else {}), *flags)


def _storable(value: Any) -> str:
    """Spells out what a rollout file cannot hold or a terminal would obey, as `\\ud83d` and `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], str(value))


def _pop_section(result: dict[str, Any], name: str) -> dict[str, Any]:
    return dict(result.pop(name)) if isinstance(result.get(name), Mapping) else {}


def _reward_fault(reward: Any) -> str | None:
    number = _number(reward)
    if number is None or not math.isfinite(number):
        return f"the reward is {reprlib.repr(reward)}, not a finite number"
    if abs(number) > _MAX_REWARD:
        return f"the reward is {number:g}, too large to train on: the limit is {_MAX_REWARD:g} either way"
    return None


def _flag_fault(flags: tuple[Any, ...]) -> str | None:
    wrong = [flag for flag in flags if flag is not None and _number(flag) not in (0, 1)]
    return f"mask_sample is {reprlib.repr(wrong[0])}, not True or False" if wrong else None


def _components_fault(components: dict[str, float]) -> str | None:
    if reserved := [name for name in _RESERVED if name in components]:
        return f"{reserved[0]!r} is reserved, and cannot name a reward component"
    if len(components) > _MAX_COMPONENTS:
        return f"the reward has {len(components)} components, and the limit is {_MAX_COMPONENTS}"
    return None


def _number(value: Any) -> float | None:
    """Takes numpy's and torch's scalars too, but not text that looks like a number."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
