"""An example of an agent. It uses only the `openai` package, and would run against any compatible server."""

import json
from typing import Any

from openai import OpenAI

NUMBER = {"type": "integer"}
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": "multiply",
            "description": "Gives a times b.",
            "parameters": {
                "type": "object",
                "properties": {"a": NUMBER, "b": NUMBER},
                "required": ["a", "b"],
            },
        },
    }
]
# A small model needs a worked example of a call.
CALL = {
    "id": "example00",
    "type": "function",
    "function": {"name": "multiply", "arguments": '{"a": 7, "b": 5}'},
}
EXAMPLE = [
    {"role": "user", "content": "What is 7 * 5?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "35"},
    {"role": "assistant", "content": "The answer is 35."},
]


def run(prompt: Any, base_url: str, api_key: str, max_turns: int = 4) -> None:
    """Plays one episode. It returns no score, so `reward.function` grades the last reply."""
    messages: list[Any] = [*EXAMPLE, *prompt.messages]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(max_turns):
            reply = client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            message = reply.choices[0].message
            if not message.tool_calls:
                return
            messages.append(message)
            for call in message.tool_calls:
                assert call.type == "function"
                result = multiply(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def multiply(arguments: dict[str, Any]) -> str:
    """Answers a malformed call too: an exception would mask the episode, sparing the model its penalty."""
    match arguments:
        case {"a": int(a), "b": int(b)}:
            return str(a * b)
    return "error: give the integers a and b"
