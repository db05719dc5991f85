"""The agents of `agent_load.py`. They are apart from it so that their processes import little."""

import http.client
import json
import os
import statistics
import time
from typing import Any
from urllib.parse import urlsplit

TOOLS = [{"name": "multiply", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}}]


class Chat:
    def __init__(self, base_url: str, api_key: str) -> None:
        self._connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
        self._headers = {"Authorization": f"Bearer {api_key}"}
        self.seconds: list[float] = []

    def turn(self, messages: list[dict[str, Any]]) -> None:
        """Appends the model's call, and an answer to it."""
        body = json.dumps({"messages": messages, "tools": TOOLS}).encode()
        start = time.perf_counter()
        self._connection.request("POST", "/v1/chat/completions", body, self._headers)
        reply = json.load(self._connection.getresponse())
        self.seconds.append(time.perf_counter() - start)
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        message = reply["choices"][0]["message"]
        messages += [
            message,
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "35"},
        ]


def crowd(prompt: Any, base_url: str, api_key: str) -> float:
    """Takes four turns, unless its prompt names a fault, which comes after the first."""
    chat, messages = Chat(base_url, api_key), prompt.messages
    chat.turn(messages)
    match prompt.data_source:
        case "hang":
            time.sleep(10**6)
        case "spin":
            sum(range(10**18))  # holds the GIL, and heeds no signal
        case "raise":
            raise KeyError("no such tool")
        case "exit":
            os._exit(3)
        case "abort":
            os.kill(os.getpid(), 9)
        case "10 MB":
            messages[-1]["content"] = "word " * 2_000_000
    for _ in range(3):
        chat.turn(messages)
    return 1.0


def timed(prompt: Any, base_url: str, api_key: str) -> dict[str, float]:
    """The median milliseconds of a turn that goes on from the last, and of one whose context is new."""
    chat, messages = Chat(base_url, api_key), prompt.messages
    for number in range(5):
        chat.turn([{"role": "user", "content": f"Attempt {number}."}, *messages])
    new_context = statistics.median(chat.seconds)
    for _ in range(16):
        chat.turn(messages)
    return {"score": 0, "new": 1e3 * new_context, "extending": 1e3 * statistics.median(chat.seconds[-15:])}
