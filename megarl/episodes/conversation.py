"""One agent's turns as rows of tokens, within the cap that they share."""

import asyncio
from dataclasses import dataclass, replace

from megarl.engines.completion import Completion, Generate
from megarl.episodes.history import History, Said
from megarl.episodes.parser import Reply
from megarl.episodes.request import ChatRequest, Refusal
from megarl.episodes.stage import LastTurn, Stage
from megarl.episodes.transcript import Transcript
from megarl.errors import InputError


@dataclass(frozen=True)
class _Context:
    """What the model reads before a turn."""

    after: Said | None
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
class Draft:
    """A turn that is sampled. It trains only once the agent has been given it."""

    request: ChatRequest
    context: _Context
    input_tokens: int
    prompt_end: str
    completion: Completion
    reply: Reply
    hit_cap: bool

    @property
    def cost(self) -> int:
        return self.context.cost + len(self.completion.token_ids)


class Conversation:
    def __init__(self, stage: Stage, generate: Generate) -> None:
        self._stage, self._generate, self._rollout = stage, generate, stage.config.rollout
        self._history = History()
        self.rows: list[Transcript] = []
        self.last_turn: LastTurn | None = None
        self.out_of_tokens = self.out_of_turns = False  # whether a request was refused for that
        self._hit_cap = False
        self._turns = 0  # with those under way
        self._spent = 0  # tokens of drafts, kept or not yet
        self._reserved = 0  # tokens that turns under way may still take
        self._released = asyncio.Event()

    @property
    def truncated(self) -> bool:
        return self._hit_cap or self.out_of_tokens

    @property
    def response_tokens(self) -> int:
        return sum(len(row.response_ids) for row in self.rows)

    async def draft(self, request: ChatRequest) -> Draft:
        """Each must then be kept or dropped. Raises Refusal."""
        if self._turns == self._rollout.max_turns:
            self.out_of_turns = True
            reached = f"rollout.max_turns ({self._rollout.max_turns})"
            self._stage.warn_once("turns", f"an agent asked for more turns than {reached}, and was refused")
            raise Refusal(f"the episode has reached {reached}", "max_turns_reached")
        context = self._context(request)
        self._turns += 1
        try:
            draft = await self._sample(request, context)
        except BaseException:
            self._turns -= 1
            raise
        self._spent += draft.cost
        return draft

    def keep(self, draft: Draft) -> None:
        after = draft.context.after
        if after and after.ends_its_row:
            row = after.row
        else:
            row = self._stage.transcript(after.row.ids[: after.length] if after else draft.context.new_ids)
            self.rows.append(row)
        if after:
            row.add_observation(draft.context.new_ids)
        row.add_turn(draft.completion)
        self._history.add(draft.context.digest, Said(draft.reply.message(), row, row.length, row.end_token))
        self.last_turn = LastTurn(draft.request.messages, draft.prompt_end, draft.completion, row)
        self._hit_cap |= draft.hit_cap
        self.out_of_tokens = False  # the agent has found a way on

    def drop(self, draft: Draft) -> None:
        self._turns -= 1
        self._spent -= draft.cost

    def _context(self, request: ChatRequest) -> _Context:
        stage, arguments = self._stage, request.template_arguments
        if unread := [name for name in arguments if not stage.chat.template.reads(name)]:
            message = f"{unread[0]:.100} cannot be honoured: the chat template does not read it"
            raise Refusal(message, "unsupported_parameter", unread[0][:100])
        stage.check_tools("rollout.agent", request.tools)
        if len(request.messages) > stage.max_prompt_tokens + self._rollout.max_new_tokens:
            raise self._no_room("there are more messages than a row has tokens")
        after, covered, digest = self._history.find(request)
        try:
            if after:
                calls = request.messages[covered - 1].get("tool_calls", ())
                limit = min(self._rollout.max_new_tokens, stage.max_input_tokens - after.length)
                ids = stage.chat.observation(
                    request.messages[covered:], after.end_token, limit, calls, arguments
                )
                if ids is None:
                    raise self._cap_reached()
            else:
                # So a row is never longer than the first one may grow.
                limit = min(stage.max_prompt_tokens + self.response_tokens, stage.max_input_tokens)
                ids = stage.chat.prompt(request.messages, "the request", limit, request.tools, arguments)
                if not ids:
                    raise self._no_room(f"these messages may take {limit} tokens (data.max_prompt_tokens)")
        except InputError as error:
            raise Refusal(str(error), "invalid_value", "messages") from None
        return _Context(after, ids, digest)

    async def _sample(self, request: ChatRequest, context: _Context) -> Draft:
        cap = self._rollout.max_new_tokens
        while True:  # turns run side by side only if all of them fit, however long they come out
            room = cap - self._spent - context.cost
            max_tokens = min(request.max_tokens or room, room)
            if room < 1:
                raise self._cap_reached()
            if max_tokens <= room - self._reserved:
                break
            self._released.clear()
            await self._released.wait()
        self._reserved += context.cost + max_tokens
        try:
            ids = context.ids
            completion = await self._generate(ids, max_tokens, request.stop)
            prompt_end = self._stage.prompt_end(ids)
            tools = [] if request.max_calls == 0 else request.tools
            earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)
            reply = await self._stage.parser.parse(prompt_end, completion, tools, earlier_calls)
        finally:
            self._reserved -= context.cost + max_tokens
            self._released.set()
        reply = replace(reply, calls=reply.calls[: request.max_calls])
        hit_cap = completion.truncated and self._spent + context.cost + max_tokens == cap
        return Draft(request, context, len(ids), prompt_end, completion, reply, hit_cap)

    def _cap_reached(self) -> Refusal:
        cap = self._rollout.max_new_tokens
        return self._no_room(
            f"an episode's turns and what answers them may take {cap} (rollout.max_new_tokens)"
        )

    def _no_room(self, why: str) -> Refusal:
        self.out_of_tokens = True
        return Refusal(
            f"The maximum context length is exceeded: {why}", "context_length_exceeded", "messages"
        )
