"""The `gsm8k` and `math` rewards."""

from typing import Any

from megarl.rewards.math.equivalence import same_answer
from megarl.rewards.math.extraction import final_answer
from megarl.rewards.math.ground_truth import stored_answers


def gsm8k(solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None) -> dict[str, float]:
    """Gives 1 if the final answer equals the stored number, which may end a worked solution."""
    return _grade(stored_answers(ground_truth, numeric=True), solution_str, extra_info or {})


def math(solution_str: str, ground_truth: Any, extra_info: dict[str, Any] | None = None) -> dict[str, float]:
    """Gives 1 if the final answer equals the stored expression, which may be boxed in a solution."""
    return _grade(stored_answers(ground_truth), solution_str, extra_info or {})


def _grade(readings: list[list[str]], response: str, extra_info: dict[str, Any]) -> dict[str, float]:
    answer = final_answer(response, truncated=bool(extra_info.get("truncated")))
    accuracy = float(any(same_answer(expected, answer) for expected in readings))
    return {"score": accuracy, "accuracy": accuracy}
