"""The protocol that a multi-turn environment implements.

An episode alternates between a turn of the model and the environment's observation. megarl calls `reset` once
for the opening messages, and then `step` after every turn. `calculator` is an example of an environment, and
`calculator_agent` one of an agent, which drives its own episode through an OpenAI client.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from megarl.chat.messages import Message
    from megarl.data.prompt import Prompt


@dataclass(frozen=True)
class ToolCall:
    """A tool call that was parsed from the model's turn."""

    id: str  # for the `tool_call_id` of the message that answers it
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """What the model said in one turn."""

    text: str  # up to the stop string; with special tokens only under reward.special_tokens
    stop_string: str | None = None  # the entry of rollout.stop that ended the turn, if any
    truncated: bool = False  # the response ran out of tokens in this turn
    last: bool = False  # a limit is reached: no observation will be shown
    tool_calls: list[ToolCall] = field(default_factory=list)  # parsed only if the episode has tools
    token_ids: list[int] = field(default_factory=list)  # as sampled


@dataclass(frozen=True)
class Step:
    """The environment's answer to a turn."""

    # Text becomes a user message, and None ends the episode.
    observation: str | list[Message] | list[dict[str, Any]] | None = None
    reward: float = 0.0  # summed over the episode's turns
    components: dict[str, float] = field(default_factory=dict)  # logged as metrics, and summed by name
    mask_sample: bool = False  # if set at any turn, the episode is left out of the loss


class Environment(Protocol):
    """Each episode gets a new instance, built with `rollout.environment_args` as keyword arguments.

    If it has a `tools` attribute after `reset`, that list of schemas replaces the prompt's tools.
    If it has an `async def close(self)`, that is awaited however the episode ends.
    """

    async def reset(self, prompt: Prompt) -> list[Message] | list[dict[str, Any]]:
        """Returns the opening messages, which are usually `prompt.messages`."""

    async def step(self, turn: Turn) -> Step:
        """Responds to a turn of the model. It is called for the last turn too."""
