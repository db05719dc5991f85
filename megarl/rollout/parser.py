"""Splits a turn into its reasoning, its content and its tool calls."""

import functools
import json
import logging
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megarl.chat.messages import FunctionCall, Message, MessageToolCall
from megarl.chat.tokenizer import ChatTokenizer
from megarl.chat.tools import Tool
from megarl.config import Config
from megarl.engines.completion import Completion
from megarl.envs import ToolCall
from megarl.sandbox.pool import ProcessDied, ProcessPool

log = logging.getLogger(__name__)

_PROCESSES = 8
_SECONDS = 10
_MAY_REASON = re.compile("think|thought|reason|channel", re.IGNORECASE)  # else SGLang need not be imported
_CALL_END = "<|call|>"  # gpt-oss ends a call and its turn with this one EOS, which its parser must see


@dataclass(frozen=True)
class ParsedTurn:
    content: str
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [_as_sent(call) for call in self.calls]
        return message

    def openai_message(self) -> dict[str, Any]:
        """Returns the message as users' code gets it: OpenAI gives None as the content of bare tool calls."""
        message: dict[str, Any] = dict(self.message())
        if self.calls and not self.content:
            message["content"] = None
        return message


class TurnParser:
    """SGLang's parsers, in processes of their own: some take exponential time on a turn that loops."""

    def __init__(self, config: Config, chat: ChatTokenizer) -> None:
        self._config, self._chat = config, chat
        rollout, source = config.rollout, chat.template.source
        self._may_reason = bool(rollout.reasoning_parser or _MAY_REASON.search(source))
        self._numbers_calls = "<|tool_call_begin|>" in source  # Kimi's model reads a call's name in its id
        added = chat.tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(token.content) for token in added if token.special))
        self._processes: ProcessPool | None = None
        may_call = rollout.agent and chat.template.shows_tools
        if rollout.has_turns and (rollout.tool_call_parser or rollout.reasoning_parser or may_call):
            self._started_processes()  # while the engines start

    async def started(self) -> None:
        if self._processes:
            await self._processes.started()

    async def close(self) -> None:
        if self._processes:
            await self._processes.close()

    async def parse(
        self, prompt_end: str, completion: Completion, tools: list[Tool], earlier_calls: int
    ) -> ParsedTurn:
        text = completion.text(functools.partial(self._chat.decode, special=True))
        reasoning, content, calls = "", text, []
        if tools or self._may_reason:
            if self._chat.decode(completion.token_ids[-1:], special=True) == _CALL_END:
                text += _CALL_END
            async with self._started_processes().acquire() as process:
                process.send((prompt_end, text, tools))
                try:
                    reasoning, content, calls = await process.reply(_SECONDS)
                    process.reusable = True
                except (TimeoutError, ProcessDied):
                    log.info("SGLang's parser gave up on a turn, which is taken as plain text: %.200r", text)
        if not self._config.reward.special_tokens:
            reasoning, content = self._special.sub("", reasoning), self._special.sub("", content)
        named = [
            ToolCall(self._call_id(name, number), name, arguments)
            for number, (name, arguments) in enumerate(calls, earlier_calls)
        ]
        return ParsedTurn(content, reasoning, named)

    def _call_id(self, name: str, number: int) -> str:
        # Mistral's templates insist on nine letters and digits.
        return f"functions.{name}:{number}" if self._numbers_calls else f"c{secrets.token_hex(4)}"

    def _started_processes(self) -> ProcessPool:
        if self._processes is None:
            config, rollout = self._config, self._config.rollout
            model = (Path(str(config.model.path)), config.data)
            arguments = (*model, rollout.tool_call_parser, rollout.reasoning_parser)
            program = "megarl.rollout.parser_host:ParserHost"
            self._processes = ProcessPool("rollout.tool_call_parser", program, arguments, _PROCESSES)
        return self._processes


def _as_sent(call: ToolCall) -> MessageToolCall:
    function: FunctionCall = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
