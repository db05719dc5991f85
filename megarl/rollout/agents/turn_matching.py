"""Finds the earlier turn of the model that a request continues.

An agent sends its whole history as text with every request. To train on the ids that were really sampled,
megarl must recognise the model's turns in that history, even if the agent's client has reformatted them.
"""

import contextlib
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.chat.messages import Message, text_of
from megarl.chat.placeholders import ImageSpan
from megarl.rollout.agents.chat_request import ChatRequest
from megarl.rollout.transcript import Transcript

_MAX_EXACT_DIGITS = 19


@dataclass(frozen=True)
class DeliveredTurn:
    """A turn that the agent has received, and where its tokens are."""

    message: Message
    row: Transcript
    end: int  # the length of the row just after this turn
    end_token: int | None  # the turn's EOS, if it has one
    cut_ids: list[int]  # the turn's tokens if a length limit cut it, since the agent may have it continued

    @property
    def ends_its_row(self) -> bool:
        return self.end == self.row.length

    @property
    def images(self) -> list[ImageSpan]:
        """Those that precede the turn."""
        return [image for image in self.row.images if image.stop <= self.end]


class TurnMatch(NamedTuple):
    turn: DeliveredTurn | None  # the latest of the model's turns among a request's messages
    known_messages: int  # the number of messages up to and including that turn
    digest: bytes  # of all the request's messages


class TurnIndex:
    """Stores each turn under a running hash of the messages up to it, so that a search takes one pass."""

    def __init__(self) -> None:
        self._turns: dict[bytes, list[DeliveredTurn]] = defaultdict(list)

    def find(self, request: ChatRequest) -> TurnMatch:
        digest = _extend_digest(b"", [request.tools, request.template_arguments])
        found = None
        known_messages = 0
        for count, message in enumerate(request.messages, 1):
            digest = _extend_digest(digest, _canonical_form(message))
            if digest not in self._turns:
                continue
            candidates = [turn for turn in self._turns[digest] if _has_same_reasoning(turn, message)]
            if candidates:
                found = max(reversed(candidates), key=lambda turn: _match_rank(turn, message))
                known_messages = count
            else:  # the agent rewrote the turn's reasoning, so nothing after it may match either
                digest = _extend_digest(digest, message["reasoning_content"])
        return TurnMatch(found, known_messages, digest)

    def add(self, request_digest: bytes, turn: DeliveredTurn) -> None:
        """`request_digest` is what `find` returned for the request that the turn answers."""
        self._turns[_extend_digest(request_digest, _canonical_form(turn.message))].append(turn)


def _extend_digest(digest: bytes, value: Any) -> bytes:
    return hashlib.blake2b(digest + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _canonical_form(message: Message) -> list[Any]:
    """Leaves out what clients change in a turn: white space, reasoning, name, call ids, JSON spacing."""
    if message["role"] != "assistant":
        return [message["role"], message["content"], message.get("name")]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], _canonical_arguments(function["arguments"])) for function in functions]
    return ["assistant", text_of(message).strip(), calls]


def _canonical_arguments(arguments: str | dict[str, Any]) -> Any:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return json.loads(arguments or "{}", parse_float=_canonical_number, parse_int=_canonical_number)
    return json.loads(json.dumps(arguments), parse_float=_canonical_number, parse_int=_canonical_number)


def _canonical_number(text: str) -> float | int:
    """JavaScript clients write 2.0 as 2, and many JSON readers round an integer of more than 64 bits."""
    if len(text) <= _MAX_EXACT_DIGITS and text.lstrip("-").isdigit():
        return int(text)
    number = float(text)
    return int(number) if number.is_integer() else number


def _has_same_reasoning(turn: DeliveredTurn, message: Message) -> bool:
    """A message without reasoning matches too, because most clients drop it."""
    reasoning = message.get("reasoning_content", "").strip()
    return reasoning in ("", turn.message.get("reasoning_content", "").strip())


def _match_rank(turn: DeliveredTurn, message: Message) -> tuple[bool, bool]:
    """Ranks turns with the same text: first one with the same call ids, then one that nothing follows yet."""
    return _call_ids(turn.message) == _call_ids(message), turn.ends_its_row


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]
