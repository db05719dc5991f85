"""The agents of `agent_load.py`. They have their own file so that their processes import little."""

import http.client
import json
import os
import statistics
import time
from typing import Any
from urllib.parse import urlsplit

SCHEMA = {"type": "object", "properties": {"a": {}, "b": {}}}
TOOL = {"type": "function", "name": "multiply", "parameters": SCHEMA}


class TimedClient:
    def __init__(self, base_url: str, api_key: str, path: str = "chat/completions") -> None:
        self._connection = http.client.HTTPConnection(urlsplit(base_url).netloc)
        self._headers = {"Authorization": f"Bearer {api_key}"}
        self._path = path
        self.seconds: list[float] = []

    def turn(self, messages: list[dict[str, Any]]) -> None:
        """Appends the model's call, and an answer to it."""
        if self._path == "responses":
            messages += self._post(input=messages, tools=[TOOL])["output"]
            call_id = messages[-1]["call_id"]
            messages.append({"type": "function_call_output", "call_id": call_id, "output": "35"})
        elif self._path == "messages":
            tool = {"name": "multiply", "input_schema": SCHEMA}
            blocks = self._post(messages=messages, tools=[tool])["content"]
            result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "35"}
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        else:
            message = self._post(messages=messages, tools=[TOOL])["choices"][0]["message"]
            call_id = message["tool_calls"][0]["id"]
            messages += [message, {"role": "tool", "tool_call_id": call_id, "content": "35"}]

    def _post(self, **parameters: Any) -> Any:
        body = json.dumps(parameters).encode()
        start = time.perf_counter()
        self._connection.request("POST", f"/v1/{self._path}", body, self._headers)
        reply = json.load(self._connection.getresponse())
        self.seconds.append(time.perf_counter() - start)
        if reply.get("error"):
            raise RuntimeError(reply["error"]["message"])
        return reply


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
    client = TimedClient(base_url, api_key, path=prompt.data_source)
    messages = prompt.messages
    for number in range(5):
        client.turn([{"role": "user", "content": f"Attempt {number}."}, *messages])
    new_context = statistics.median(client.seconds)
    for _ in range(16):
        client.turn(messages)
    return {"score": 0, "new": 1e3 * new_context, "extending": 1e3 * statistics.median(client.seconds[-15:])}
