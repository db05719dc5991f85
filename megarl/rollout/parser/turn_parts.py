"""What is read from a turn, and which calls an agent or an environment may be given."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.chat.messages import is_within_depth
from megarl.chat.tools import Tool


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass
class TurnParts:
    """Collects a turn's text and calls, in the order in which the model wrote them."""

    tools: list[Tool]
    one_call_only: bool = False  # Llama 3.1's and gpt-oss's templates cannot write two calls in a turn
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    broken_calls: int = 0
    _texts: list[str] = field(default_factory=lambda: [""])  # before, between and after the calls

    @property
    def content(self) -> str:
        if not self.calls:
            return self._texts[0]
        return "\n".join(text.strip() for text in self._texts if text.strip())

    def add_text(self, text: str) -> None:
        self._texts[-1] += text

    def add_calls(self, calls: list[Call], markup: str) -> None:
        """Adds the calls that were read from `markup`. If none was, or one is unusable, it stays as text."""
        too_many = self.one_call_only and len(self.calls) + len(calls) > 1
        if calls and not too_many and all(map(self._is_usable, calls)):
            self.calls += calls
            self._texts.append("")
        else:
            self.broken_calls += 1
            self.add_text(markup)

    def _is_usable(self, call: Call) -> bool:
        """The call must name a tool, and survive the way to the agent and back into the template."""
        if not any(tool["function"]["name"] == call.name for tool in self.tools):
            return False
        if not (isinstance(call.arguments, dict) and is_within_depth(call.arguments)):
            return False
        try:
            json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError):  # a Python set, NaN, or half of a character
            return False
        return True
