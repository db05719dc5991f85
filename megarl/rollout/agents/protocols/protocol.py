"""What each protocol has to provide. Errors have OpenAI's shape unless it gives them another."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from megarl.chat.images import ImageError, ImageStore
from megarl.chat.messages import Message, MessageError, normalize_message, with_images
from megarl.rollout.agents.api_error import APIError, invalid_value
from megarl.rollout.agents.chat_reply import ChatReply, Choice
from megarl.rollout.agents.chat_request import ChatRequest, SentMessage
from megarl.rollout.agents.response_store import ResponseStore

type Json = dict[str, Any]


class APIProtocol(ABC):
    """An instance reads one request, and then writes the reply to it."""

    keep_alive_event = ": keep-alive\n\n"  # a comment, which clients skip

    def __init__(self, body: bytes, store: ResponseStore, images: ImageStore) -> None:
        """Raises APIError for a request that is malformed, or asks for something that is not supported."""
        self._store = store
        self._images = images
        self.request = self._read(body)

    @abstractmethod
    def _read(self, body: bytes) -> ChatRequest: ...

    def _normalized(self, sent: SentMessage) -> Message:
        """The model's own code may hold the API key, so a request can name no file but a stored image."""
        try:
            [message] = with_images([normalize_message(sent.fields)], self._images.add)
        except (MessageError, ImageError) as error:
            raise invalid_value(sent.param, error) from None
        return message

    @abstractmethod
    def reply_body(self, reply: ChatReply) -> Json: ...

    @abstractmethod
    def reply_events(self, reply: ChatReply) -> Iterator[str]:
        """Yields the reply as server-sent events."""

    def token_count_body(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    @classmethod
    def error_body(cls, error: APIError) -> Json:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    @classmethod
    def error_event(cls, error: APIError) -> str:
        return event(cls.error_body(error))


def event(data: Json) -> str:
    """Formats a server-sent event. One whose data has a `type` is named after it."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def openai_logprobs(choice: Choice) -> list[Json]:
    """A token that is only part of a character has no text, and is given without its bytes."""
    return [
        {
            "token": text,
            "logprob": logprob,
            "bytes": [] if "\N{REPLACEMENT CHARACTER}" in text else list(text.encode()),
            "top_logprobs": [],
        }
        for text, logprob in choice.logprobs
    ]
