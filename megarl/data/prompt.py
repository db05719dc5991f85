"""One prompt, whatever file it came from."""

import json
from dataclasses import dataclass, field
from typing import Any

type Message = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    ground_truth: Any = None  # what the reward function gets
    data_source: str = ""
    extra_info: dict[str, Any] = field(default_factory=dict)
    loss_multiplier: float = 1.0
    index: int = -1  # its place in the data set

    @property
    def answer(self) -> str:
        """The ground truth as text: empty if there is none, JSON for a list or a dict."""
        if self.ground_truth is None:
            return ""
        if isinstance(self.ground_truth, str):
            return self.ground_truth
        return json.dumps(self.ground_truth, ensure_ascii=False, default=str)
