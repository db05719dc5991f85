"""Reward functions: how they are loaded, run and read, and the built-in ones.

A sample is graded in these steps:

1. The caller describes it in a `RewardRequest`, and hands that to a `grader_pool.GraderPool`.
   For a function in verl's batch form, it hands over all of a group's requests together.
2. The pool sends it to a grader, which is a sandbox process that runs `grader_host`.
3. There `functions` calls the reward function, in verl's form or, through `slime`, in slime's.
4. `score` turns the result, or the failure, into a `Score`. `info` bounds the extras that are not numbers.

`builtin` declares the built-in rewards, and `settings` reads their `reward.kwargs`.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RewardRequest:
    """Everything that a reward function may ask about one sample. The first four fields are verl's."""

    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: dict[str, Any]
    messages: list[Any] = field(default_factory=list)  # the conversation before the graded turn
    step: int = 0  # the training step that the sample is for, or that the validation follows
    is_validation: bool = False
    # Only functions in slime's form read the rest.
    prompt_text: str = ""  # after the chat template
    tokens: list[int] = field(default_factory=list)  # of the prompt and the response
    response_mask: list[bool] = field(default_factory=list)
    prompt_index: int = -1
