"""Samples the turns that one agent asks for, and records them as rows of tokens.

A request that continues the last turn of a row extends that row. Any other starts a new row, as when the
agent has summarised its history or branches from an earlier turn. Each sampled token trains in exactly one
row, and all rows share the episode's budget.
"""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

from megarl.engines.completion import Completion, Generate
from megarl.rollout.agents.api_error import APIError, ContextLengthError, request_errors
from megarl.rollout.agents.chat_reply import ChatReply, Choice, token_logprobs
from megarl.rollout.agents.chat_request import ChatRequest
from megarl.rollout.agents.turn_input import RequestEncoder, TurnInput, over_budget
from megarl.rollout.agents.turn_matching import DeliveredTurn, TurnIndex
from megarl.rollout.context import RolloutContext
from megarl.rollout.episode import EpisodeBudget, GradedTurn
from megarl.rollout.parser import ParsedTurn
from megarl.rollout.transcript import Transcript


@dataclass(frozen=True)
class _Sample:
    completion: Completion
    whole: ParsedTurn  # the turn from its beginning, which may be a prefill
    choice: Choice  # what the agent gets


@dataclass(frozen=True)
class PendingTurn:
    """A turn that has been sampled, but that the agent has not yet received.

    If the request asks for several samples, each costs as much as a turn of its own.
    """

    request: ChatRequest
    request_number: int  # counted from 1 in each episode
    input: TurnInput
    prompt_end: str
    samples: list[_Sample]

    @property
    def cost(self) -> int:
        return sum(self.input.cost + len(sample.completion.token_ids) for sample in self.samples)


class Conversation:
    def __init__(self, context: RolloutContext, generate: Generate, *, trains: bool = True) -> None:
        self._context = context
        self._trains = trains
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

    def for_served_models(self) -> "Conversation":
        """Returns one for the turns that do not train. It has its own budget, and nobody reads its rows."""
        return Conversation(self._context, self._generate, trains=False)

    async def sample_turn(self, request: ChatRequest) -> PendingTurn:
        """Samples the turn that the request asks for, or raises APIError.

        The turn holds a reservation in the budget until the caller passes it to `commit` or `drop`.
        """
        self._requests_received += 1
        request_number = self._requests_received
        self._check_turn_limit(request.samples)
        self._context.check_tools("rollout.agent", request.messages, request.tools)
        with self._noting_length_errors():
            turn_input = self._encode(request, self._budget, self._max_prompt_tokens)
            max_tokens = await self._reserve(request, turn_input)
        reserved = request.samples * (turn_input.cost + max_tokens)
        try:
            turn = await self._generate_and_parse(request, request_number, turn_input, max_tokens)
        except BaseException:
            self._release(turns=request.samples, tokens=reserved)
            raise
        self._release(turns=0, tokens=reserved - turn.cost)
        return turn

    def count_tokens(self, request: ChatRequest) -> int:
        """Returns the length of the input that the request would give the model, even if it is too long."""
        return self._encode(request, EpisodeBudget(1, sys.maxsize, sys.maxsize), sys.maxsize).length

    def commit(self, turn: PendingTurn) -> ChatReply:
        """Adds a turn that the agent receives to the rows, so that it trains."""
        self.last_turn, *_ = [self._add_to_row(turn, sample) for sample in turn.samples]
        self._budget.spend(turns=len(turn.samples), tokens=turn.cost)
        self._release(turns=len(turn.samples), tokens=turn.cost)
        self._last_answered_request = max(self._last_answered_request, turn.request_number)
        choices = [sample.choice for sample in turn.samples]
        self._cut_turn_times += [self._requests_received for choice in choices if choice.is_cut]
        return ChatReply(choices, turn.input.length)

    def drop(self, turn: PendingTurn) -> None:
        """Discards a turn that the agent never received. It costs nothing, and does not train."""
        self._release(turns=len(turn.samples), tokens=turn.cost)

    def refuse_oversized_request(self, error: ContextLengthError) -> NoReturn:
        """Refuses a request that is too large to read, in the same way as any other that is too long."""
        self._check_turn_limit(1)
        with self._noting_length_errors():
            raise error

    @property
    def _max_row_tokens(self) -> int:
        return self._context.max_prompt_tokens + self._rollout.max_new_tokens

    @property
    def _max_prompt_tokens(self) -> int:
        # A later prompt may repeat all that was sampled, which keeps its row within the first row's limit.
        # That of a served model, such as a judge, may repeat all that the policy can sample.
        sampled = self.response_tokens if self._trains else self._rollout.max_new_tokens
        return min(self._context.max_prompt_tokens + sampled, self._context.max_input_tokens)

    def _encode(self, request: ChatRequest, budget: EpisodeBudget, max_prompt_tokens: int) -> TurnInput:
        if len(request.messages) > self._max_row_tokens:
            raise ContextLengthError("there are more messages than a row has tokens")
        with request_errors():
            return RequestEncoder(self._context, self._index, budget, max_prompt_tokens).encode(request)

    async def _reserve(self, request: ChatRequest, turn_input: TurnInput) -> int:
        """Waits until the turn fits into the budget beside other pending ones. Returns its token limit."""
        samples = request.samples
        while True:
            self._check_turn_limit(samples)
            share = self._budget.tokens_left // samples - turn_input.cost
            available = min(share, self._max_row_tokens - turn_input.length)
            if available < 1:
                raise over_budget(self._context)
            max_tokens = min(request.max_tokens or available, available)
            if self._budget.try_reserve(turns=samples, tokens=samples * (turn_input.cost + max_tokens)):
                return max_tokens
            self._budget_released.clear()
            await self._budget_released.wait()

    def _release(self, *, turns: int, tokens: int) -> None:
        self._budget.release(turns=turns, tokens=tokens)
        self._budget_released.set()

    async def _generate_and_parse(
        self, request: ChatRequest, request_number: int, turn_input: TurnInput, max_tokens: int
    ) -> PendingTurn:
        context, input_ids, prefill = self._context, turn_input.ids, turn_input.prefill
        prefill_ids = prefill.ids if prefill else []
        prompt_end = context.prompt_end(input_ids[: -len(prefill_ids)] if prefill_ids else input_ids)
        tools = [] if request.max_tool_calls == 0 else request.tools
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)

        async def parse(completion: Completion) -> ParsedTurn:
            parsed = await context.parser.parse(prompt_end, completion, tools, earlier_calls)
            return replace(parsed, calls=parsed.calls[: request.max_tool_calls])

        async def sample() -> _Sample:
            completion = await self._generate(input_ids, max_tokens, request.stop, turn_input.images)
            completion = replace(completion, prefill_ids=prefill_ids)
            added = whole = await parse(completion)
            if prefill:
                begun = replace(completion, token_ids=[], truncated=True, stop_string=None)
                added = prefill.rest_of(whole, await parse(begun))
            stop = completion.stop_string if completion.stop_string in request.stop else None
            logprobs = token_logprobs(context.chat, completion) if request.logprobs else []
            choice = Choice(added, len(completion.token_ids), completion.truncated, stop, logprobs)
            return _Sample(completion, whole, choice)

        samples = await asyncio.gather(*(sample() for _ in range(request.samples)))
        return PendingTurn(request, request_number, turn_input, prompt_end, samples)

    def _add_to_row(self, turn: PendingTurn, sample: _Sample) -> GradedTurn:
        completion, added, prefill = sample.completion, sample.choice.turn, turn.input.prefill
        history = prefill.history if prefill else turn.request.messages
        row = self._row_for(turn.input)
        row.add_turn(completion)
        row.describe_turn(history, sample.whole.openai_message(), sample.whole)
        cut_ids = [*completion.prefill_ids, *completion.token_ids] if completion.truncated else []
        delivered = DeliveredTurn(added.message(), row, row.length, row.end_token, cut_ids)
        self._index.add(turn.input.digest, delivered)
        if prefill:  # the agent may also send its prefill and the reply back as one message
            joined = replace(sample.whole, content=prefill.text + added.content)
            self._index.add(prefill.digest, replace(delivered, message=joined.message()))
        return GradedTurn(history, turn.prompt_end, completion, row)

    def _row_for(self, turn_input: TurnInput) -> Transcript:
        """Returns a row that ends with the turn's input: an earlier one extended, or else a new one."""
        previous = turn_input.previous
        if previous and previous.ends_its_row:
            row = previous.row
        elif previous:
            # On a branch, the earlier turns are the new row's prompt, so that they do not train again.
            row = self._context.new_row(previous.row.ids[: previous.end], previous.images)
            self.rows.append(row)
        else:
            row = self._context.new_row(turn_input.new_ids, turn_input.new_images)
            self.rows.append(row)
        if previous:
            row.add_observation(turn_input.new_ids, turn_input.new_images)
        return row

    def _check_turn_limit(self, turns: int) -> None:
        if self._budget.turns_left < turns:
            self.out_of_turns = True
            limit = f"rollout.max_turns ({self._rollout.max_turns})"
            self._context.warn_once("turns", f"an agent asked for more turns than {limit}, and was refused")
            reason = "the episode has reached" if turns == 1 else f"n={turns} would take the episode beyond"
            raise APIError(f"{reason} {limit}", "max_turns_reached")

    @contextlib.contextmanager
    def _noting_length_errors(self) -> Iterator[None]:
        try:
            yield
        except ContextLengthError:
            self._last_too_long_time = self._requests_received
            raise
