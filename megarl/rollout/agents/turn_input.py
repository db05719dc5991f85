"""Turns a request into the tokens that the model reads, reusing the sampled ids of its earlier turns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from megarl.chat.messages import Message, text_of
from megarl.chat.placeholders import ImageSpan
from megarl.errors import InputError
from megarl.rollout.agents.api_error import APIError, ContextLengthError
from megarl.rollout.agents.chat_request import ChatRequest, check_for_media
from megarl.rollout.agents.prefill import Prefill, append_prefill, split_prefill
from megarl.rollout.agents.turn_matching import DeliveredTurn, TurnIndex
from megarl.rollout.context import RolloutContext
from megarl.rollout.episode import EpisodeBudget

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # what templates call it


@dataclass(frozen=True)
class TurnInput:
    """The tokens that the model reads before it samples."""

    previous: DeliveredTurn | None  # the turn that the request continues
    new_ids: list[int]  # the observation after that turn or, without one, a whole prompt; then any prefill
    new_images: Sequence[ImageSpan]  # in `new_ids`
    digest: bytes  # of the request's messages, for the `TurnIndex`
    prefill: Prefill | None = None

    @property
    def ids(self) -> list[int]:
        if self.previous is None:
            return self.new_ids
        return self.previous.row.ids[: self.previous.end] + self.new_ids

    @property
    def images(self) -> Sequence[ImageSpan]:
        if self.previous is None:
            return self.new_images
        return [*self.previous.images, *(image.shifted(self.previous.end) for image in self.new_images)]

    @property
    def length(self) -> int:
        return len(self.new_ids) + (self.previous.end if self.previous else 0)

    @property
    def cost(self) -> int:
        """The tokens that it takes from the budget. An observation counts, but a prompt does not."""
        return len(self.new_ids) if self.previous else 0


@dataclass(frozen=True)
class RequestEncoder:
    context: RolloutContext
    index: TurnIndex
    budget: EpisodeBudget  # limits an observation
    max_prompt_tokens: int

    def encode(self, request: ChatRequest) -> TurnInput:
        """Raises APIError if the request is too long, or cannot be encoded for any other reason."""
        request = replace(request, template_arguments=self._template_arguments(request))
        try:
            history, prefill = split_prefill(request.messages)
            previous, known_messages, digest = self.index.find(request)
            check_for_media(request, known_messages)
            if prefill is None:
                return TurnInput(previous, *self._encode_new(request, previous, known_messages), digest)
            same_turn = previous if known_messages == len(request.messages) else None
            return self._encode_with_prefill(replace(request, messages=history), prefill, digest, same_turn)
        except InputError as error:
            raise APIError(str(error), "invalid_value", "messages") from None

    def _encode_with_prefill(
        self, before: ChatRequest, prefill: Message, digest: bytes, same_turn: DeliveredTurn | None
    ) -> TurnInput:
        """`before` is the request without its prefill. `same_turn` is set if the model wrote that itself."""
        previous, known_messages, digest_before = self.index.find(before)
        new_ids: list[int]
        images: list[ImageSpan]
        if same_turn and same_turn.cut_ids:  # it goes on in the same row, just where it was cut
            previous, new_ids, turn_ids = same_turn, [], same_turn.cut_ids
            images = []
        else:
            new_ids, images = self._encode_new(before, previous, known_messages)
            new_ids, turn_ids = append_prefill(self.context.chat, new_ids, prefill, before.template_arguments)
            new_ids = new_ids + turn_ids
        if len(new_ids) > self._limit(previous):
            raise self._too_long(previous)
        begun = Prefill(before.messages, digest_before, text_of(prefill), turn_ids)
        return TurnInput(previous, new_ids, images, digest, begun)

    def _encode_new(
        self, request: ChatRequest, previous: DeliveredTurn | None, start: int
    ) -> tuple[list[int], list[ImageSpan]]:
        """Encodes the messages from index `start` on, which follow the turn `previous`."""
        chat, limit, arguments = self.context.chat, self._limit(previous), request.template_arguments
        if previous:
            calls = request.messages[start - 1].get("tool_calls", ())
            ids = chat.encode_observation(
                request.messages[start:], previous.end_token, limit, calls, arguments
            )
        else:
            ids = chat.encode_prompt(request.messages, "the request", limit, request.tools, arguments) or None
        if ids is None:
            raise self._too_long(previous)
        return ids, chat.find_images(ids, request.messages[start:])

    def _limit(self, previous: DeliveredTurn | None) -> int:
        return self.budget.observation_limit(previous.end) if previous else self.max_prompt_tokens

    def _too_long(self, previous: DeliveredTurn | None) -> ContextLengthError:
        if previous:
            return over_budget(self.context)
        limit = f"{self.max_prompt_tokens} tokens (data.max_prompt_tokens)"
        return ContextLengthError(f"these messages may take at most {limit}")

    def _template_arguments(self, request: ChatRequest) -> dict[str, Any]:
        reads = self.context.chat.template.reads_argument
        for name in request.template_arguments:
            if not reads(name):
                message = f"{name:.100} is not supported: the chat template does not read it"
                raise APIError(message, "unsupported_parameter", name[:100])
        arguments = {}
        thinking_switch = next(filter(reads, _THINKING_SWITCHES), "thinking")
        switches = {thinking_switch: request.thinking, "reasoning_effort": request.reasoning_effort}
        for name, value in switches.items():
            if value is not None and reads(name):
                arguments[name] = value
            elif value is not None:
                warning = f"rollout.agent sets {name}, which is ignored: the chat template has no such switch"
                self.context.warn_once(name, warning)
        return arguments | request.template_arguments


def over_budget(context: RolloutContext) -> ContextLengthError:
    limit = f"{context.config.rollout.max_new_tokens} tokens (rollout.max_new_tokens)"
    return ContextLengthError(f"an episode's turns and observations may take at most {limit}")
