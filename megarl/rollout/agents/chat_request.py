"""What an agent asks for, in whichever protocol it asked."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.chat.media import STRAY_MEDIA, has_stray_media
from megarl.chat.messages import Message
from megarl.chat.tools import Tool
from megarl.rollout.agents.api_error import invalid_value


class SentMessage(NamedTuple):
    """A message before it is normalised."""

    param: str  # where its content is in the request, for an error
    fields: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    model: str
    messages: list[Message]
    sent_messages: list[SentMessage]  # the last of `messages`, or all of them; for `check_for_media`
    tools: list[Tool]
    max_tool_calls: int | None  # in the turn that it asks for
    max_tokens: int | None
    stream: bool
    ignored_sampling: dict[str, Any]  # the sampling settings that it asks for
    stop: list[str] = field(default_factory=list)
    samples: int = 1  # OpenAI's `n`
    logprobs: bool = False
    template_arguments: dict[str, Any] = field(default_factory=dict)
    # Frameworks send these two unasked, so they are no error if the template has no such switch.
    thinking: bool | None = None
    reasoning_effort: str | None = None


def check_for_media(request: ChatRequest, start: int) -> None:
    """Raises APIError if a message from index `start` on holds media other than its image parts.

    The earlier ones were checked in an earlier request, and searching a long history again would be slow.
    """
    stored = len(request.messages) - len(request.sent_messages)
    for param, message in request.sent_messages[max(0, start - stored) :]:
        # What the model wrote itself is text, whatever it looks like.
        if message["role"] != "assistant" and has_stray_media(message):
            raise invalid_value(param, STRAY_MEDIA)
