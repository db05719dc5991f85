"""Remembers one episode's responses, which a later request to the Responses API may name by their ids."""

import json
from typing import Any

from megarl.chat.messages import Message
from megarl.rollout.agents.api_error import APIError


class ResponseStore:
    """It holds at most one response for each turn, and each distinct message once, however often it came."""

    def __init__(self) -> None:
        self._histories: dict[str, list[str]] = {}  # by response id: its input and its output, as JSON
        self._distinct: dict[str, str] = {}
        self._items: dict[str, dict[str, Any]] = {}  # the responses' output items, by id

    def add(self, response_id: str, history: list[Message], output: list[dict[str, Any]]) -> None:
        texts = map(json.dumps, history)
        self._histories[response_id] = [self._distinct.setdefault(text, text) for text in texts]
        self._items |= {item["id"]: item for item in output}

    def history(self, response_id: str) -> list[Message]:
        if response_id not in self._histories:
            raise _not_found(response_id, "previous_response_not_found", "previous_response_id")
        return json.loads(f"[{','.join(self._histories[response_id])}]")

    def item(self, item_id: str, param: str) -> dict[str, Any]:
        if item_id not in self._items:
            raise _not_found(item_id, "item_not_found", param)
        return self._items[item_id]


def _not_found(name: str, code: str, param: str) -> APIError:
    message = f"{param}: {name!r:.100} was not found; an episode knows only its own responses with store=true"
    return APIError(message, code, param)
