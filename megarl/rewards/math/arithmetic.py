"""The `arithmetic` reward, which compares last numbers only and so does not need math-verify."""

import re
from decimal import Decimal
from typing import Any

from megarl.rewards.math.extraction import answer_text
from megarl.rewards.math.ground_truth import no_answer_error, stored_answers

# A minus right after a digit is a subtraction, and a comma counts only between thousands.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:[eE][-+]?\d{1,4}(?!\d))?")
_HALF_BREVITY_TOKENS = 16  # the length at which the `brevity` component is 0.5


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def ends_with_answer(text: str, ground_truth: Any) -> bool:
    """Says whether the last number after any thinking is the stored answer."""
    answer = last_number(" ".join(stored_answers(ground_truth, numeric=True)[0]))
    if answer is None:
        raise no_answer_error(ground_truth)
    return last_number(answer_text(text)) == answer


def arithmetic(solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> dict[str, float]:
    """Gives 1 if the response ends with the stored answer and was not truncated."""
    accuracy = float(ends_with_answer(solution_str, ground_truth) and not extra_info["truncated"])
    brevity = _HALF_BREVITY_TOKENS / (_HALF_BREVITY_TOKENS + extra_info["response_tokens"])
    return {"score": accuracy, "accuracy": accuracy, "brevity": brevity}
