"""One agent's turns as rows of tokens, within the cap that they share."""

import asyncio
from dataclasses import dataclass, replace
from typing import NoReturn

from megarl.engines.completion import Completion, Generate
from megarl.errors import InputError
from megarl.rollout.agents.chat_request import APIError, ChatRequest, check_for_media
from megarl.rollout.agents.turn_matching import DeliveredTurn, TurnIndex
from megarl.rollout.context import GradedTurn, RolloutContext
from megarl.rollout.parser import ParsedTurn
from megarl.rollout.transcript import Transcript


@dataclass(frozen=True)
class _Context:
    """What the model reads before a turn."""

    after: DeliveredTurn | None
    new_ids: list[int]  # the observation after that turn, or else a whole prompt
    digest: bytes

    @property
    def ids(self) -> list[int]:
        return self.after.row.ids[: self.after.length] + self.new_ids if self.after else self.new_ids

    @property
    def cost(self) -> int:
        """Against the cap."""
        return len(self.new_ids) if self.after else 0


@dataclass(frozen=True)
class PendingTurn:
    """A turn that is sampled. It trains only once the agent has been given it."""

    request: ChatRequest
    number: int  # of the request, in its episode
    context: _Context
    input_tokens: int
    prompt_end: str
    completion: Completion
    reply: ParsedTurn

    @property
    def cost(self) -> int:
        return self.context.cost + len(self.completion.token_ids)


class Conversation:
    def __init__(self, stage: RolloutContext, generate: Generate) -> None:
        self._stage, self._generate, self._rollout = stage, generate, stage.config.rollout
        self._history = TurnIndex()
        self.rows: list[Transcript] = []
        self.last_turn: GradedTurn | None = None
        self.turns = 0  # that the agent was given
        self.out_of_turns = False  # whether a request was refused for that
        self._spent = 0  # tokens of the turns that the agent was given
        self._open_turns = 0  # being sampled, or sampled and not yet given to the agent
        self._reserved = 0  # tokens that the open turns may take
        self._released = asyncio.Event()
        # The agent has gone on from a limit if it got a turn for a request that it sent afterwards. So each
        # limit is noted as the number of requests that had come by then.
        self._requests = 0
        self._last_answered = 0  # the highest number of a request that got its turn
        self._cuts: list[int] = []  # when the agent was given a turn that a length limit had cut
        self._last_refusal = -1  # when a request was last refused for its length

    @property
    def cut_turns(self) -> int:
        """How many turns a length limit has cut, and the agent has gone on from."""
        return sum(cut < self._last_answered for cut in self._cuts)

    @property
    def out_of_tokens(self) -> bool:
        """Whether the episode ends on a request that was too long."""
        return self._last_refusal >= self._last_answered

    @property
    def truncated(self) -> bool:
        """Whether the episode ends on a length limit, be it the run's or the agent's own `max_tokens`."""
        return self.out_of_tokens or len(self._cuts) > self.cut_turns

    @property
    def response_tokens(self) -> int:
        return sum(len(row.response_ids) for row in self.rows)

    async def draft(self, request: ChatRequest) -> PendingTurn:
        """Each must then be kept or dropped. Raises Refusal."""
        self._requests += 1
        number = self._requests
        self._check_turns()
        context = self._context(request)
        max_tokens = await self._wait_for_room(request, context)
        reserved = context.cost + max_tokens
        self._open_turns += 1
        self._reserved += reserved
        try:
            draft = await self._sample(request, number, context, max_tokens)
        except BaseException:
            self._release(1, reserved)
            raise
        self._release(0, reserved - draft.cost)
        return draft

    def refuse_unread(self, why: str) -> NoReturn:
        """Treats a request that is too large to read as any other that does not fit."""
        self._check_turns()
        raise self._no_room(why)

    def keep(self, draft: PendingTurn) -> None:
        after = draft.context.after
        if after and after.ends_its_row:
            row = after.row
        else:
            row = self._stage.transcript(after.row.ids[: after.length] if after else draft.context.new_ids)
            self.rows.append(row)
        if after:
            row.add_observation(draft.context.new_ids)
        row.add_turn(draft.completion)
        self._history.add(
            draft.context.digest, DeliveredTurn(draft.reply.message(), row, row.length, row.end_token)
        )
        self.last_turn = GradedTurn(draft.request.messages, draft.prompt_end, draft.completion, row)
        self.turns += 1
        self._spent += draft.cost
        self._release(1, draft.cost)
        self._last_answered = max(self._last_answered, draft.number)
        if draft.completion.truncated:
            self._cuts.append(self._requests)

    def drop(self, draft: PendingTurn) -> None:
        self._release(1, draft.cost)

    def _release(self, turns: int, tokens: int) -> None:
        self._open_turns -= turns
        self._reserved -= tokens
        self._released.set()

    def _check_turns(self) -> None:
        if self.turns >= self._rollout.max_turns:
            self.out_of_turns = True
            reached = f"rollout.max_turns ({self._rollout.max_turns})"
            self._stage.warn_once("turns", f"an agent asked for more turns than {reached}, and was refused")
            raise APIError(f"the episode has reached {reached}", "max_turns_reached")

    def _context(self, request: ChatRequest) -> _Context:
        stage, arguments = self._stage, request.template_arguments
        if unread := [name for name in arguments if not stage.chat.template.reads_argument(name)]:
            message = f"{unread[0]:.100} cannot be honoured: the chat template does not read it"
            raise APIError(message, "unsupported_parameter", unread[0][:100])
        stage.check_tools("rollout.agent", request.messages, request.tools)
        if len(request.messages) > stage.max_prompt_tokens + self._rollout.max_new_tokens:
            raise self._no_room("there are more messages than a row has tokens")
        after, covered, digest = self._history.find(request)
        check_for_media(request, covered)
        try:
            if after:
                calls = request.messages[covered - 1].get("tool_calls", ())
                limit = min(self._rollout.max_new_tokens, stage.max_input_tokens - after.length)
                ids = stage.chat.encode_observation(
                    request.messages[covered:], after.end_token, limit, calls, arguments
                )
                if ids is None:
                    raise self._cap_reached()
            else:
                # So a row is never longer than the first one may grow.
                limit = min(stage.max_prompt_tokens + self.response_tokens, stage.max_input_tokens)
                ids = stage.chat.encode_prompt(
                    request.messages, "the request", limit, request.tools, arguments
                )
                if not ids:
                    raise self._no_room(f"these messages may take {limit} tokens (data.max_prompt_tokens)")
        except InputError as error:
            raise APIError(str(error), "invalid_value", "messages") from None
        return _Context(after, ids, digest)

    async def _wait_for_room(self, request: ChatRequest, context: _Context) -> int:
        """Returns the turn's token limit. Turns run side by side only if all fit at their longest."""
        while True:
            self._check_turns()
            room = self._rollout.max_new_tokens - self._spent - context.cost
            if room < 1:
                raise self._cap_reached()
            max_tokens = min(request.max_tokens or room, room)
            has_turn = self.turns + self._open_turns < self._rollout.max_turns
            if has_turn and max_tokens <= room - self._reserved:
                return max_tokens
            self._released.clear()
            await self._released.wait()

    async def _sample(
        self, request: ChatRequest, number: int, context: _Context, max_tokens: int
    ) -> PendingTurn:
        ids = context.ids
        completion = await self._generate(ids, max_tokens, request.stop)
        prompt_end = self._stage.prompt_end(ids)
        tools = [] if request.max_calls == 0 else request.tools
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)
        reply = await self._stage.parser.parse(prompt_end, completion, tools, earlier_calls)
        reply = replace(reply, calls=reply.calls[: request.max_calls])
        return PendingTurn(request, number, context, len(ids), prompt_end, completion, reply)

    def _cap_reached(self) -> APIError:
        cap = self._rollout.max_new_tokens
        return self._no_room(
            f"an episode's turns and what answers them may take {cap} (rollout.max_new_tokens)"
        )

    def _no_room(self, why: str) -> APIError:
        self._last_refusal = self._requests
        return APIError(
            f"The maximum context length is exceeded: {why}", "context_length_exceeded", "messages"
        )
