"""What a grader process is told about one sample."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Context:
    """What only some reward functions read."""

    messages: list[dict[str, Any]] = field(default_factory=list)  # all that precedes the graded turn
    prompt_text: str = ""  # templated
    tokens: list[int] = field(default_factory=list)  # of the prompt and the response
    response_mask: list[bool] = field(default_factory=list)
    prompt_index: int = -1


class Request(NamedTuple):
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    context: Context | None = None
