"""Has turns parsed in processes that run `parser_host`.

Some of SGLang's parsers take exponential time on a turn that repeats itself, and only a process can be
stopped.
"""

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
from megarl.errors import InputError
from megarl.rollout.parser.turn_parts import TurnParts
from megarl.sandbox.pool import ProcessDied, ProcessPool

log = logging.getLogger(__name__)

_MAX_PROCESSES = 8
_TIMEOUT_SECONDS = 10
# A template without any of these words has no reasoning to parse, which saves importing SGLang.
_REASONING_WORDS = re.compile("think|thought|reason|channel", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedTurn:
    content: str
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    broken_calls: int = 0  # calls that cannot be read, or that name an unknown tool; they stay in `content`

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [_in_openai_format(call) for call in self.calls]
        return message

    def openai_message(self) -> dict[str, Any]:
        """Returns the message as users' code gets it: OpenAI gives None as the content of bare tool calls."""
        message: dict[str, Any] = dict(self.message())
        if self.calls and not self.content:
            message["content"] = None
        return message


class TurnParser:
    """Starts its processes only if they are needed, which single-turn tasks never do."""

    def __init__(self, config: Config, chat: ChatTokenizer) -> None:
        self._config = config
        self._chat = chat
        rollout = config.rollout
        self._may_have_reasoning = bool(
            rollout.reasoning_parser or _REASONING_WORDS.search(chat.template.source)
        )
        self._uses_kimi_call_ids = "<|tool_call_begin|>" in chat.template.source
        added_tokens = chat.tokenizer.added_tokens_decoder.values()
        self._special_tokens = re.compile("|".join(re.escape(t.content) for t in added_tokens if t.special))
        self._has_warned = False
        self._pool: ProcessPool | None = None
        agent_may_call_tools = rollout.agent and chat.template.shows_tools
        if rollout.has_turns and (
            rollout.tool_call_parser or rollout.reasoning_parser or agent_may_call_tools
        ):
            self._start_pool_once()  # now, so that importing SGLang does not delay the first turn

    async def wait_until_ready(self) -> None:
        if self._pool:
            await self._pool.started()

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()

    async def parse(
        self, prompt_end: str, completion: Completion, tools: list[Tool], earlier_calls: int
    ) -> ParsedTurn:
        """All that is not reasoning or a good call is content. `earlier_calls` counts the calls before it.

        Raises InputError if there are tools, and no parser reads calls as the chat template writes them.
        """
        text = completion.text(functools.partial(self._chat.decode, special=True))
        parts = TurnParts(tools)
        parts.add_text(text)
        if tools or self._may_have_reasoning:
            try:
                parts = await self._ask_host(prompt_end, text, completion.stop_string or "", tools)
            except (TimeoutError, ProcessDied):
                log.info("SGLang's parser gave up on a turn, which is taken as plain text: %.200r", text)
                parts.broken_calls = 1 if tools else 0
        reasoning, content = parts.reasoning, parts.content
        if not self._config.reward.special_tokens:
            reasoning = self._special_tokens.sub("", reasoning)
            content = self._special_tokens.sub("", content)
        tool_calls = [
            ToolCall(self._call_id(name, number), name, arguments)
            for number, (name, arguments) in enumerate(parts.calls, earlier_calls)
        ]
        return ParsedTurn(content, reasoning, tool_calls, parts.broken_calls)

    async def _ask_host(self, prompt_end: str, text: str, stop_string: str, tools: list[Tool]) -> TurnParts:
        async with self._start_pool_once().acquire() as process:
            process.send((prompt_end, text, stop_string, tools))
            parts, unreadable_example = await process.reply(_TIMEOUT_SECONDS)
            process.reusable = True
        if tools and unreadable_example:
            self._report_unreadable_calls(unreadable_example)
        return parts

    def _report_unreadable_calls(self, example: str) -> None:
        """A parser that the user named is kept, as a prompt may ask for another format than the template."""
        problem = f"calls exactly as the chat template writes them, such as {example!r:.300}"
        name = self._config.rollout.tool_call_parser
        if name is None:
            raise InputError(
                f"rollout.tool_call_parser: none of SGLang's parsers reads {problem}. Name the one to use "
                "anyway, or give another template in data.chat_template_args.chat_template"
            )
        if not self._has_warned:
            self._has_warned = True
            log.warning("rollout.tool_call_parser: %s does not read %s", name, problem)

    def _call_id(self, name: str, number: int) -> str:
        if self._uses_kimi_call_ids:
            return f"functions.{name}:{number}"  # Kimi's model reads the function's name from the id
        return f"c{secrets.token_hex(4)}"  # Mistral's templates insist on nine letters and digits

    def _start_pool_once(self) -> ProcessPool:
        if self._pool is None:
            config = self._config
            folder = Path(str(config.model.path))
            arguments = (
                folder,
                config.data,
                config.rollout.tool_call_parser,
                config.rollout.reasoning_parser,
            )
            program = "megarl.rollout.parser.parser_host:ParserHost"
            self._pool = ProcessPool("rollout.tool_call_parser", program, arguments, _MAX_PROCESSES)
        return self._pool


def _in_openai_format(call: ToolCall) -> MessageToolCall:
    function: FunctionCall = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
