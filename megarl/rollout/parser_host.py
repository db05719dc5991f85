"""Runs SGLang's reasoning and tool-call parsers in a sandbox process, for `parser.TurnParser`."""

import contextlib
import json
import logging
import socket
from pathlib import Path
from typing import Any

from sglang.srt.entrypoints.openai.protocol import Tool as SGLangTool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser import template_detection
from sglang.srt.parser.reasoning_parser import ReasoningParser

from megarl.chat.messages import Message, MessageToolCall, is_within_depth
from megarl.chat.tokenizer import ChatTokenizer, common_prefix_length
from megarl.chat.tools import Tool, example_tool
from megarl.config.schema.data import DataConfig
from megarl.errors import InputError, suggest
from megarl.sandbox import wire

# Several parsers may read the same format, and these are preferred. The first is also the fallback.
_COMMON_TOOL_PARSERS = ("hermes", "llama3", "mistral", "pythonic")

type _Call = tuple[str, dict[str, Any]]  # the function's name and its arguments


class ParserHost:
    """A parser that the config does not name is chosen to suit the chat template."""

    def __init__(
        self, folder: Path, data: DataConfig, tool_parser: str | None, reasoning_parser: str | None
    ) -> None:
        _check_parser_name("rollout.tool_call_parser", tool_parser, FunctionCallParser.ToolCallParserEnum)
        _check_parser_name("rollout.reasoning_parser", reasoning_parser, ReasoningParser.DetectorMap)
        logging.getLogger("sglang").setLevel(logging.CRITICAL)  # a model in training writes many broken calls
        self._chat = ChatTokenizer(folder, data)
        source = self._chat.template.source
        always_reasons, reasoning_toggle = template_detection.detect_reasoning_pattern(source)
        model = (source, self._chat.tokenizer, reasoning_toggle, always_reasons)
        self._reasoning_parser = reasoning_parser or template_detection.detect_reasoning_parser(*model)
        self._tool_parser = tool_parser or self._choose_tool_parser(
            template_detection.detect_tool_call_parser(*model)
        )
        print(f"SGLang's parsers: {self._tool_parser} for tool calls, {self._reasoning_parser} for reasoning")

    def serve(self, channel: socket.socket) -> None:
        stream = channel.makefile("rb")
        while True:
            prompt_end, text, tools = wire.read(stream)
            channel.sendall(wire.encode(self._parse(prompt_end, text, tools)))

    def _parse(self, prompt_end: str, text: str, tools: list[Tool]) -> tuple[str, str, list[_Call], int]:
        """Returns the turn's reasoning, its content, its calls and the number of broken calls."""
        reasoning = ""
        if self._reasoning_parser:
            reasoning, text = self._split_reasoning(prompt_end, text, bool(tools))
        if not tools:
            return reasoning, text, [], 0
        content, calls = self._split_calls(self._tool_parser, text, tools)
        detector = FunctionCallParser([], self._tool_parser, self._chat.tokenizer).detector
        return reasoning, content, calls, int(detector.has_tool_call(content))

    def _split_reasoning(self, prompt_end: str, text: str, has_tools: bool) -> tuple[str, str]:
        options = {"tokenizer": self._chat.tokenizer, "tool_call_parser_active": has_tools}
        parser = ReasoningParser(self._reasoning_parser, False, force_reasoning=False, **options)
        if prompt_end.rstrip().endswith(parser.detector.think_start_token.rstrip()):
            # The template wrote the opening tag, so the turn begins inside its reasoning.
            parser = ReasoningParser(self._reasoning_parser, False, force_reasoning=True, **options)
        reasoning, rest = parser.parse_non_stream(text)
        return reasoning or "", rest or ""

    def _split_calls(self, parser_name: str, text: str, tools: list[Tool]) -> tuple[str, list[_Call]]:
        """Returns the content and the calls. A broken call stays in the content, where the agent sees it."""
        with contextlib.suppress(Exception):  # parsers raise all sorts on text that they do not expect
            schemas = [SGLangTool.model_validate(tool) for tool in tools]
            parser = FunctionCallParser(schemas, parser_name, self._chat.tokenizer)
            content, found = parser.parse_non_stream(text)
            calls = [(call.name, json.loads(call.parameters or "{}")) for call in found]
            if calls and all(isinstance(args, dict) and is_within_depth(args) for _, args in calls):
                return content or "", calls
        return text, []

    def _choose_tool_parser(self, detected: str | None) -> str:
        """Returns the first parser that can read a call as the template writes it.

        `detected` is SGLang's own choice. It is tried first, but is missing or wrong for many models.
        """
        name, arguments = "look_up", {"text": "a b"}
        tools = [example_tool(name, "text")]
        call: MessageToolCall = {
            "id": "c12345678",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        with contextlib.suppress(InputError):
            text = self._render_call(call, tools)
            for candidate in [detected, *_COMMON_TOOL_PARSERS, *FunctionCallParser.ToolCallParserEnum]:
                if candidate and self._split_calls(candidate, text, tools)[1] == [(name, arguments)]:
                    return candidate
        return detected or _COMMON_TOOL_PARSERS[0]

    def _render_call(self, call: MessageToolCall, tools: list[Tool]) -> str:
        """Returns the text that the model would sample to make this call, without its EOS."""
        chat = self._chat
        question: Message = {"role": "user", "content": "?"}
        turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt_ids = chat.encode(chat.template.render([question], "", tools))
        all_ids = chat.encode(chat.template.render([question, turn], "", tools, add_generation_prompt=False))
        turn_ids = all_ids[common_prefix_length(prompt_ids, all_ids) :]
        return chat.decode(turn_ids, special=True).rstrip().removesuffix(chat.tokenizer.eos_token or "")


def _check_parser_name(key: str, name: str | None, known: dict[str, Any]) -> None:
    if name and name not in known:
        hint = suggest(name, known) or f"; choose one of {', '.join(known)}"
        raise InputError(f"{key}: SGLang has no parser named {name!r}{hint}")
