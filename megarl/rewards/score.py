"""Turns what a reward function, an environment or an agent returns into a checked `Score`."""

import math
import re
import reprlib
import traceback
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.chat.messages import MessageError
from megarl.rewards.info import fit_info
from megarl.utils.credentials import redact

_RESERVED_NAMES = ("score", "mean")
_MAX_ERROR_CHARACTERS = 2000
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # tabs and newlines stay
_MAX_REWARD = 1e30  # advantages and returns reach the trainers as float32
_MAX_COMPONENTS = 256  # each becomes a column of the whole batch, and a metric


class GradingError(ValueError):
    """A failed grading whose message says it all, so that it is stored without a traceback."""


@dataclass(frozen=True)
class Score:
    """The result of grading a sample or a turn. Adding two gives their sum, or the first error.

    `components` are named numbers that are logged beside the reward. If `error` is set, the reward is NaN.
    """

    reward: float = 0.0
    components: dict[str, float] = field(default_factory=dict)
    mask_sample: bool = False
    error: str = ""
    info: dict[str, Any] = field(default_factory=dict, compare=False)  # stored, but never trained on

    def __add__(self, other: "Score") -> "Score":
        mask_sample = self.mask_sample or other.mask_sample
        info = fit_info(self.info | other.info)
        if error := self.error or other.error:
            return Score(math.nan, {}, mask_sample, error, info)
        sums = {name: self.components.get(name, 0.0) + value for name, value in other.components.items()}
        return Score(self.reward + other.reward, self.components | sums, mask_sample, info=info)


def failure(cause: str | BaseException) -> Score:
    """Returns the score of a sample that could not be graded. It is NaN, since a failure is not a 0."""
    if isinstance(cause, str | GradingError | MessageError):
        text = str(cause)
    else:
        text = "".join(traceback.format_exception(cause, limit=-3, chain=False)).strip()
    return Score(math.nan, error=cut_middle(_escape_unprintable(redact(text)), _MAX_ERROR_CHARACTERS))


def cut_middle(text: str, max_characters: int) -> str:
    """Shortens a long error message to its beginning and its end."""
    half = max_characters // 2
    return text if len(text) <= max_characters else f"{text[:half]} [...] {text[-half:]}"


def make_score(reward: Any, extras: Mapping[str, Any], *mask_flags: Any) -> Score:
    """Builds a score, or a failure if a value is invalid. Numeric extras are components, others `info`."""
    numbers = {name: _as_number(value) for name, value in extras.items()}
    components = {
        _escape_unprintable(name): n for name, n in numbers.items() if n is not None and math.isfinite(n)
    }
    info = fit_info({name: extras[name] for name, number in numbers.items() if number is None})
    mask_sample = any(_as_number(flag) == 1 for flag in mask_flags)
    if error := _reward_error(reward) or _flag_error(mask_flags) or _components_error(components):
        return replace(failure(error), mask_sample=mask_sample, info=info)
    return Score(float(reward), components, mask_sample, info=info)


def read_result(result: Any) -> Score:
    """Reads a reward function's return value: a number, or a dict with a `score`."""
    if not isinstance(result, Mapping):
        return make_score(result, {})
    if "score" not in result:
        return failure(f"the reward function returned no 'score', only {reprlib.repr(list(result))}")
    top = dict(result)
    reward = top.pop("score")
    nested = _pop_section(top, "extra_info")
    # `mask_sample` may stand at the top or in `extra_info`, and in the `instance_config` of either.
    configs = [_pop_section(place, "instance_config") for place in (nested, top)]
    flags = [place.pop("mask_sample", None) for place in (top, nested, *configs)]
    extras = nested | top
    if instance_config := configs[0] | configs[1]:
        extras["instance_config"] = instance_config
    return make_score(reward, extras, *flags)


def read_group_results(results: Any, samples: int) -> list[Score]:
    """Reads what a group's reward function returns: a result for each sample, in their order."""
    is_scalar = getattr(results, "ndim", None) == 0  # an array or tensor that only looks iterable
    if is_scalar or not isinstance(results, Iterable) or isinstance(results, str | bytes | Mapping | Set):
        raise GradingError(
            f"the reward function returned {reprlib.repr(results)}, not a list with a result for each "
            "of its solution_strs"
        )
    scores = [read_result(result) for result in results]
    if len(scores) != samples:
        raise GradingError(f"the reward function returned {len(scores)} results for {samples} solution_strs")
    return scores


def _escape_unprintable(value: Any) -> str:
    """Escapes what Parquet cannot store or a terminal would act on, such as `\\ud83d` and `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], str(value))


def _pop_section(result: dict[str, Any], name: str) -> dict[str, Any]:
    return dict(result.pop(name)) if isinstance(result.get(name), Mapping) else {}


def _reward_error(reward: Any) -> str | None:
    number = _as_number(reward)
    if number is None or not math.isfinite(number):
        return f"the reward is {reprlib.repr(reward)}, not a finite number"
    if abs(number) > _MAX_REWARD:
        return f"the reward is {number:g}, too large to train on: the limit is {_MAX_REWARD:g} either way"
    return None


def _flag_error(flags: tuple[Any, ...]) -> str | None:
    wrong = [flag for flag in flags if flag is not None and _as_number(flag) not in (0, 1)]
    return f"mask_sample is {reprlib.repr(wrong[0])}, not True or False" if wrong else None


def _components_error(components: dict[str, float]) -> str | None:
    if reserved := [name for name in _RESERVED_NAMES if name in components]:
        return f"{reserved[0]!r} is reserved, and cannot name a reward component"
    if len(components) > _MAX_COMPONENTS:
        return f"the reward has {len(components)} components, and the limit is {_MAX_COMPONENTS}"
    return None


def _as_number(value: Any) -> float | None:
    """Returns the value as a float, or None. NumPy's and torch's scalars count, but text does not."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
