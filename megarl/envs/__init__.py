"""What a multi-turn environment implements."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from megarl.chat.messages import Message
    from megarl.data.prompt import Prompt


@dataclass(frozen=True)
class ToolCall:
    id: str  # for the `tool_call_id` of the message that answers it
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """What the model said."""

    text: str  # up to the stop string; with special tokens only under reward.special_tokens
    stop_string: str | None = None  # the one that ended the turn, if one did
    truncated: bool = False  # the response ran out of tokens in this turn
    last: bool = False  # a limit is reached: no observation will be shown
    tool_calls: list[ToolCall] = field(default_factory=list)  # of the tools that the episode has
    token_ids: list[int] = field(default_factory=list)  # as sampled


@dataclass(frozen=True)
class Step:
    """The environment's answer to a turn."""

    # Text becomes a user message, and None ends the episode.
    observation: str | list[Message] | list[dict[str, Any]] | None = None
    reward: float = 0.0
    components: dict[str, float] = field(default_factory=dict)
    mask_sample: bool = False


class Environment(Protocol):
    """One instance plays one sample. It is built with `rollout.environment_args` as keywords.

    If it has `tools`, a list of schemas, after `reset`, they take the place of the prompt's.
    If it has an `async def close(self)`, that is awaited however the episode ends.
    """

    async def reset(self, prompt: Prompt) -> list[Message] | list[dict[str, Any]]:
        """The opening messages: `prompt.messages`, or a rewriting of them."""

    async def step(self, turn: Turn) -> Step:
        """Called after every turn of the model, the last included."""
