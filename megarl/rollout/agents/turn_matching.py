"""Finds the earlier turn that a request goes on from, however its client has spelt that turn."""

import contextlib
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from megarl.chat.messages import Message
from megarl.rollout.agents.chat_request import ChatRequest
from megarl.rollout.transcript import Transcript


@dataclass(frozen=True)
class DeliveredTurn:
    """A turn that the agent was given, and where its tokens end."""

    message: Message
    row: Transcript
    length: int
    end_token: int | None

    @property
    def ends_its_row(self) -> bool:
        return self.length == self.row.length


class TurnIndex:
    """A turn goes by a digest of all messages up to it, so a search takes one pass over a request."""

    def __init__(self) -> None:
        self._turns: dict[bytes, list[DeliveredTurn]] = defaultdict(list)

    def find(self, request: ChatRequest) -> tuple[DeliveredTurn | None, int, bytes]:
        """The latest turn among its messages, how many messages that covers, and the digest of them all."""
        digest = _digest(b"", [request.tools, request.template_arguments])
        found, covered = None, 0
        for count, message in enumerate(request.messages, 1):
            digest = _digest(digest, _meaning(message))
            if turns := [turn for turn in self._turns.get(digest, ()) if _may_be(turn, message)]:
                found, covered = max(reversed(turns), key=lambda turn: _likeness(turn, message)), count
            elif digest in self._turns:  # its reasoning was rewritten, so what follows is new too
                digest = _digest(digest, message["reasoning_content"])
        return found, covered, digest

    def add(self, request_digest: bytes, turn: DeliveredTurn) -> None:
        self._turns[_digest(request_digest, _meaning(turn.message))].append(turn)


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.blake2b(before + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


def _meaning(message: Message) -> list[Any]:
    """Clients strip a turn, drop its reasoning, sign it, renumber its calls and space their JSON anew."""
    if message["role"] != "assistant":
        return [message["role"], message["content"], message.get("name")]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(function["name"], _parsed(function["arguments"])) for function in functions]
    return ["assistant", (message["content"] or "").strip(), calls]


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return json.loads(arguments or "{}", parse_float=_whole_if_it_can_be)
    return json.loads(json.dumps(arguments), parse_float=_whole_if_it_can_be)


def _whole_if_it_can_be(text: str) -> float | int:
    """JavaScript writes 2.0 as 2."""
    return int(number) if (number := float(text)).is_integer() else number


def _reasoning(message: Message) -> str:
    return message.get("reasoning_content", "").strip()


def _may_be(turn: DeliveredTurn, message: Message) -> bool:
    return _reasoning(message) in ("", _reasoning(turn.message))


def _likeness(turn: DeliveredTurn, message: Message) -> tuple[bool, bool]:
    """Among turns that say the same, the one with these call ids, or else one that nothing follows yet."""
    ours, theirs = ([call.get("id") for call in m.get("tool_calls", ())] for m in (turn.message, message))
    return ours == theirs, turn.ends_its_row
