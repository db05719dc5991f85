"""The agents of `agent_load.py`. They have their own file so that their processes import little."""

import http.client
import json
import os
import statistics
import time
from typing import Any
from urllib.parse import urlsplit

TOOLS = [{"name": "multiply", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}}]


class TimedClient:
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


def four_turns(prompt: Any, base_url: str, api_key: str) -> float:
    """Takes four turns, unless its prompt names a fault, which comes after the first."""
    client = TimedClient(base_url, api_key)
    messages = prompt.messages
    client.turn(messages)
    match prompt.data_source:
        case "hang":
            time.sleep(10**6)
        case "spin":
            sum(range(10**18))  # holds the GIL, and ignores signals
        case "raise":
            raise KeyError("no such tool")
        case "exit":
            os._exit(3)
        case "abort":
            os.kill(os.getpid(), 9)
        case "10 MB":
            messages[-1]["content"] = "word " * 2_000_000
    for _ in range(3):
        client.turn(messages)
    return 1.0


def timed(prompt: Any, base_url: str, api_key: str) -> dict[str, float]:
    """Returns the median milliseconds of a turn that extends its history, and of one with a new history."""
    client = TimedClient(base_url, api_key)
    messages = prompt.messages
    for number in range(5):
        client.turn([{"role": "user", "content": f"Attempt {number}."}, *messages])
    new_context = statistics.median(client.seconds)
    for _ in range(16):
        client.turn(messages)
    return {"score": 0, "new": 1e3 * new_context, "extending": 1e3 * statistics.median(client.seconds[-15:])}
