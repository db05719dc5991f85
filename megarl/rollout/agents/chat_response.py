"""Puts a turn into the formats of OpenAI's chat completions: one object, or a stream of chunks."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from megarl.rollout.agents.conversation import PendingTurn


class ChatResponse:
    """It is kept until the episode ends, in case of a retry, so it holds no reference to the long request."""

    def __init__(self, turn: PendingTurn) -> None:
        request, completion = turn.request, turn.completion
        self.is_stream = request.stream
        self._stream_usage = request.stream_usage
        self._common_fields = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._message = turn.parsed.openai_message()
        if completion.truncated:
            self._finish_reason = "length"
        elif turn.parsed.calls:
            self._finish_reason = "tool_calls"
        else:
            self._finish_reason = "stop"
        self._usage = {
            "prompt_tokens": turn.input_tokens,
            "completion_tokens": len(completion.token_ids),
            "total_tokens": turn.input_tokens + len(completion.token_ids),
        }

    def as_object(self) -> dict[str, Any]:
        choice = {
            "index": 0,
            "message": self._message,
            "finish_reason": self._finish_reason,
            "logprobs": None,
        }
        return self._common_fields | {"object": "chat.completion", "choices": [choice], "usage": self._usage}

    def as_chunks(self) -> Iterator[dict[str, Any]]:
        common = self._common_fields | {"object": "chat.completion.chunk"}
        for delta in self._deltas():
            yield common | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield common | {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish_reason}]}
        if self._stream_usage:
            yield common | {"choices": [], "usage": self._usage}

    def _deltas(self) -> Iterator[dict[str, Any]]:
        yield {"role": "assistant"}
        for name in ("reasoning_content", "content"):
            if self._message.get(name) is not None:
                yield {name: self._message[name]}
        for index, call in enumerate(self._message.get("tool_calls", ())):
            yield {"tool_calls": [{"index": index} | call]}
