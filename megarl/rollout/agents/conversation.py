"""Samples the turns that one agent asks for, and records them as rows of tokens.

A request that continues the last turn of a row extends that row. Any other starts a new row, as when the
agent has summarised its history or branches from an earlier turn. Each sampled token trains in exactly one
row, and all rows share the episode's budget.
"""

import asyncio
from dataclasses import dataclass, replace
from typing import NoReturn

from megarl.engines.completion import Completion, Generate
from megarl.errors import InputError
from megarl.rollout.agents.chat_request import APIError, ChatRequest, check_for_media
from megarl.rollout.agents.turn_matching import DeliveredTurn, TurnIndex
from megarl.rollout.context import RolloutContext
from megarl.rollout.episode import GradedTurn
from megarl.rollout.parser import ParsedTurn
from megarl.rollout.transcript import Transcript


@dataclass(frozen=True)
class _TurnInput:
    """The tokens that the model reads before a turn."""

    previous: DeliveredTurn | None  # the turn that the request continues
    new_ids: list[int]  # the observation after that turn or, without one, a whole prompt
    digest: bytes  # of the request's messages, for the `TurnIndex`

    @property
    def ids(self) -> list[int]:
        if self.previous is None:
            return self.new_ids
        return self.previous.row.ids[: self.previous.end] + self.new_ids

    @property
    def cost(self) -> int:
        """The tokens that it takes from the budget. An observation counts, but a prompt does not."""
        return len(self.new_ids) if self.previous else 0


@dataclass(frozen=True)
class PendingTurn:
    """A turn that has been sampled, but that the agent has not yet received."""

    request: ChatRequest
    request_number: int  # counted from 1 in each episode
    input: _TurnInput
    input_tokens: int
    prompt_end: str
    completion: Completion
    parsed: ParsedTurn

    @property
    def cost(self) -> int:
        return self.input.cost + len(self.completion.token_ids)


class Conversation:
    def __init__(self, context: RolloutContext, generate: Generate) -> None:
        self._context = context
        self._generate = generate
        self._rollout = context.config.rollout
        self._budget = context.new_budget()
        self._budget_released = asyncio.Event()
        self._index = TurnIndex()
        self.rows: list[Transcript] = []
        self.last_turn: GradedTurn | None = None
        self.out_of_turns = False  # whether a request was refused because of `rollout.max_turns`
        # A length limit truncates the episode unless the agent goes on from it: that is, unless it gets a
        # turn for a request that it sent afterwards. As requests may overlap, the times below are counted in
        # requests received.
        self._requests_received = 0
        self._last_answered_request = 0  # the highest number of a request that got its turn
        self._cut_turn_times: list[int] = []  # when the agent received a turn that a length limit had cut
        self._last_too_long_time = -1  # when a request was last refused for its length

    @property
    def turns(self) -> int:
        """The number of turns that the agent has received."""
        return self._budget.turns_taken

    @property
    def cut_turns(self) -> int:
        """The number of turns that a length limit cut, and that the agent went on from."""
        return sum(time < self._last_answered_request for time in self._cut_turn_times)

    @property
    def out_of_tokens(self) -> bool:
        """Whether the episode ends on a request that was too long."""
        return self._last_too_long_time >= self._last_answered_request

    @property
    def truncated(self) -> bool:
        """Whether the episode ends on a length limit: the run's, or the agent's own `max_tokens`."""
        return self.out_of_tokens or len(self._cut_turn_times) > self.cut_turns

    @property
    def response_tokens(self) -> int:
        return sum(len(row.response_ids) for row in self.rows)

    async def sample_turn(self, request: ChatRequest) -> PendingTurn:
        """Samples the turn that the request asks for, or raises APIError.

        The turn holds a reservation in the budget until the caller passes it to `commit` or `drop`.
        """
        self._requests_received += 1
        request_number = self._requests_received
        self._check_turn_limit()
        turn_input = self._encode_request(request)
        max_tokens = await self._reserve(request, turn_input)
        reserved = turn_input.cost + max_tokens
        try:
            turn = await self._generate_and_parse(request, request_number, turn_input, max_tokens)
        except BaseException:
            self._release(turns=1, tokens=reserved)
            raise
        self._release(turns=0, tokens=reserved - turn.cost)
        return turn

    def commit(self, turn: PendingTurn) -> None:
        """Adds a turn that the agent receives to the rows, so that it trains."""
        row = self._row_for(turn.input)
        row.add_turn(turn.completion)
        row.describe_turn(turn.request.messages, turn.parsed.openai_message(), turn.parsed)
        self._index.add(
            turn.input.digest, DeliveredTurn(turn.parsed.message(), row, row.length, row.end_token)
        )
        self.last_turn = GradedTurn(turn.request.messages, turn.prompt_end, turn.completion, row)
        self._budget.spend(turns=1, tokens=turn.cost)
        self._release(turns=1, tokens=turn.cost)
        self._last_answered_request = max(self._last_answered_request, turn.request_number)
        if turn.completion.truncated:
            self._cut_turn_times.append(self._requests_received)

    def drop(self, turn: PendingTurn) -> None:
        """Discards a turn that the agent never received. It costs nothing, and does not train."""
        self._release(turns=1, tokens=turn.cost)

    def refuse_oversized_request(self, reason: str) -> NoReturn:
        """Refuses a request that is too large to read, in the same way as any other that is too long."""
        self._check_turn_limit()
        self._refuse_as_too_long(reason)

    def _encode_request(self, request: ChatRequest) -> _TurnInput:
        context = self._context
        arguments = request.template_arguments
        for name in arguments:
            if not context.chat.template.reads_argument(name):
                message = f"{name:.100} is not supported: the chat template does not read it"
                raise APIError(message, "unsupported_parameter", name[:100])
        context.check_tools("rollout.agent", request.messages, request.tools)
        if len(request.messages) > context.max_prompt_tokens + self._rollout.max_new_tokens:
            self._refuse_as_too_long("there are more messages than a row has tokens")
        previous, known_messages, digest = self._index.find(request)
        check_for_media(request, known_messages)
        try:
            if previous:
                new_ids = self._encode_observation(request, previous, known_messages)
            else:
                new_ids = self._encode_prompt(request)
        except InputError as error:
            raise APIError(str(error), "invalid_value", "messages") from None
        return _TurnInput(previous, new_ids, digest)

    def _encode_observation(self, request: ChatRequest, previous: DeliveredTurn, start: int) -> list[int]:
        """Encodes the messages from index `start` on, which follow the turn `previous`."""
        ids = self._context.chat.encode_observation(
            request.messages[start:],
            previous.end_token,
            self._budget.observation_limit(previous.end),
            request.messages[start - 1].get("tool_calls", ()),
            request.template_arguments,
        )
        if ids is None:
            self._refuse_as_over_budget()
        return ids

    def _encode_prompt(self, request: ChatRequest) -> list[int]:
        context = self._context
        # A later prompt may repeat all that was sampled, which keeps its row within the first row's limit.
        limit = min(context.max_prompt_tokens + self.response_tokens, context.max_input_tokens)
        ids = context.chat.encode_prompt(
            request.messages, "the request", limit, request.tools, request.template_arguments
        )
        if not ids:
            self._refuse_as_too_long(
                f"these messages may take at most {limit} tokens (data.max_prompt_tokens)"
            )
        return ids

    async def _reserve(self, request: ChatRequest, turn_input: _TurnInput) -> int:
        """Waits until the turn fits into the budget beside other pending ones. Returns its token limit."""
        while True:
            self._check_turn_limit()
            available = self._budget.tokens_left - turn_input.cost
            if available < 1:
                self._refuse_as_over_budget()
            max_tokens = min(request.max_tokens or available, available)
            if self._budget.try_reserve_turn(turn_input.cost + max_tokens):
                return max_tokens
            self._budget_released.clear()
            await self._budget_released.wait()

    def _release(self, *, turns: int, tokens: int) -> None:
        self._budget.release(turns=turns, tokens=tokens)
        self._budget_released.set()

    async def _generate_and_parse(
        self, request: ChatRequest, request_number: int, turn_input: _TurnInput, max_tokens: int
    ) -> PendingTurn:
        input_ids = turn_input.ids
        completion = await self._generate(input_ids, max_tokens, request.stop)
        prompt_end = self._context.prompt_end(input_ids)
        tools = [] if request.max_tool_calls == 0 else request.tools
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)
        parsed = await self._context.parser.parse(prompt_end, completion, tools, earlier_calls)
        parsed = replace(parsed, calls=parsed.calls[: request.max_tool_calls])
        return PendingTurn(
            request, request_number, turn_input, len(input_ids), prompt_end, completion, parsed
        )

    def _row_for(self, turn_input: _TurnInput) -> Transcript:
        """Returns a row that ends with the turn's input: an earlier one extended, or else a new one."""
        previous = turn_input.previous
        if previous and previous.ends_its_row:
            row = previous.row
        else:
            # On a branch, the earlier turns are the new row's prompt, so that they do not train again.
            row = self._context.new_row(previous.row.ids[: previous.end] if previous else turn_input.new_ids)
            self.rows.append(row)
        if previous:
            row.add_observation(turn_input.new_ids)
        return row

    def _check_turn_limit(self) -> None:
        if self._budget.turns_left <= 0:
            self.out_of_turns = True
            limit = f"rollout.max_turns ({self._rollout.max_turns})"
            self._context.warn_once("turns", f"an agent asked for more turns than {limit}, and was refused")
            raise APIError(f"the episode has reached {limit}", "max_turns_reached")

    def _refuse_as_over_budget(self) -> NoReturn:
        self._refuse_as_too_long(
            f"an episode's turns and observations may take at most {self._rollout.max_new_tokens} tokens "
            "(rollout.max_new_tokens)"
        )

    def _refuse_as_too_long(self, reason: str) -> NoReturn:
        self._last_too_long_time = self._requests_received
        # Agent frameworks recognise this code and these words, and may then shorten their history.
        raise APIError(
            f"The maximum context length is exceeded: {reason}", "context_length_exceeded", "messages"
        )
