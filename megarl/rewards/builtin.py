"""Declares the built-in rewards: all that the rest of megarl knows about each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Builtin:
    """A built-in reward. It names its code by import path, so that only its graders import its libraries."""

    function: str  # a reward function; with `settings`, a class of them that is built from those
    settings: str | None = None  # a subclass of `RewardSettings`; without one, it takes no `reward.kwargs`
    needs_answer: bool = False  # every row must have one
    answer_is_formula: bool = False  # rows are then checked for damaged LaTeX and spreadsheet numbers
    answer_is_tests: bool = False  # which may hold any text, even what looks like damaged LaTeX


def _maths(function: str) -> Builtin:
    return Builtin(f"megarl.rewards.math.{function}", needs_answer=True, answer_is_formula=True)


BUILTIN_REWARDS = {
    "gsm8k": _maths("scoring:gsm8k"),
    "math": _maths("scoring:math"),
    "arithmetic": _maths("arithmetic:arithmetic"),
    "code": Builtin(
        "megarl.rewards.code.reward:CodeReward",
        "megarl.rewards.code.reward:CodeSettings",
        needs_answer=True,
        answer_is_tests=True,
    ),
    "judge": Builtin("megarl.rewards.judge:Judge", "megarl.rewards.server_settings:JudgeSettings"),
    "reward_model": Builtin(
        "megarl.rewards.reward_model:RewardModel", "megarl.rewards.server_settings:RewardModelSettings"
    ),
}
