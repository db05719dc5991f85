"""A turn in the shapes of OpenAI's API."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from megarl.rollout.agents.conversation import PendingTurn


class ChatResponse:
    """Holds none of the history, since it is kept for a retry until the episode ends."""

    def __init__(self, draft: PendingTurn) -> None:
        request, completion = draft.request, draft.completion
        self.is_stream, self._stream_usage = request.stream, request.stream_usage
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._message = draft.reply.openai_message()
        if completion.truncated:
            self._finish = "length"
        else:
            self._finish = "tool_calls" if draft.reply.calls else "stop"
        self._usage = {
            "prompt_tokens": draft.input_tokens,
            "completion_tokens": len(completion.token_ids),
            "total_tokens": draft.input_tokens + len(completion.token_ids),
        }

    def whole(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message, "finish_reason": self._finish, "logprobs": None}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage}

    def chunks(self) -> Iterator[dict[str, Any]]:
        head = self._head | {"object": "chat.completion.chunk"}
        for delta in self._deltas():
            yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish}]}
        if self._stream_usage:
            yield head | {"choices": [], "usage": self._usage}

    def _deltas(self) -> Iterator[dict[str, Any]]:
        yield {"role": "assistant"}
        for name in ("reasoning_content", "content"):
            if self._message.get(name) is not None:
                yield {name: self._message[name]}
        for index, call in enumerate(self._message.get("tool_calls", ())):
            yield {"tool_calls": [{"index": index} | call]}
