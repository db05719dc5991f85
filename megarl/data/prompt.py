"""A prompt: one row of a data set, in the same form whichever file it came from."""

import json
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from megarl.chat.messages import Message
from megarl.chat.tools import Tool, tools_in_column


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    ground_truth: Any = None  # the answer, which the reward function gets
    data_source: str = ""  # the row's `data_source` column, or else the name of its file
    extra_info: dict[str, Any] = field(default_factory=dict)  # the row's other columns
    loss_multiplier: float = 1.0  # the weight of its samples in the loss; at 0, none is generated
    index: int = -1  # its index in the data set
    task: str = ""  # the name of its task; empty in a run without `tasks`
    origin: str = field(default="", compare=False)  # for messages, such as "train.jsonl, line 7"

    @property
    def display_name(self) -> str:
        """What an error calls this prompt: its file and line if they are known, or else its index."""
        if self.origin:
            return self.origin
        return f"prompt {self.index}" + (f" of {self.data_source}" if self.data_source else "")

    @property
    def tools(self) -> list[Tool]:
        """The row's `tools` column in OpenAI's form; empty unless it holds tools' schemas."""
        return tools_in_column(self.extra_info.get("tools"))

    @property
    def answer(self) -> str:
        """The ground truth as text: empty if there is none, JSON for a list or a dict."""
        if self.ground_truth is None:
            return ""
        if isinstance(self.ground_truth, list | dict):
            return json.dumps(self.ground_truth, ensure_ascii=False, default=str)
        return scalar_text(self.ground_truth)


def trained_turns(messages: list[Message]) -> list[int]:
    """Returns the indices of the assistant's turns, except a first message and any with a `weight` of 0."""
    return [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and message.get("weight") != 0
    ]


def scalar_text(value: Any) -> str:
    """Writes a value as text, the same way whichever type a file gave it: 4 and 4.0 are both "4"."""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float | Decimal):
        text = format(Decimal(str(value)), "f")
        return text.rstrip("0").removesuffix(".") if "." in text else text
    return value.decode() if isinstance(value, bytes) else str(value)
