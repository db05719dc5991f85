"""What runs in a parser's process: SGLang's reasoning and tool-call parsers."""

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
from megarl.config.schema import DataConfig
from megarl.errors import InputError, suggest
from megarl.sandbox import wire

# Of parsers that read the same calls, these are tried first. The first also serves if none reads them.
_USUAL_PARSERS = ("hermes", "llama3", "mistral", "pythonic")

type Parsed = tuple[str, str, list[tuple[str, dict[str, Any]]]]  # reasoning, content, calls


class ParserHost:
    def __init__(
        self, folder: Path, data: DataConfig, tool_parser: str | None, reasoning_parser: str | None
    ) -> None:
        _check_name("rollout.tool_call_parser", tool_parser, FunctionCallParser.ToolCallParserEnum)
        _check_name("rollout.reasoning_parser", reasoning_parser, ReasoningParser.DetectorMap)
        logging.getLogger("sglang").setLevel(logging.CRITICAL)  # a model in training writes many broken calls
        self._chat = ChatTokenizer(folder, data)
        source = self._chat.template.source
        always, toggle = template_detection.detect_reasoning_pattern(source)
        model = (source, self._chat.tokenizer, toggle, always)
        self._reasoning_parser = reasoning_parser or template_detection.detect_reasoning_parser(*model)
        self._tool_parser = tool_parser or self._choose(template_detection.detect_tool_call_parser(*model))
        print(f"SGLang's parsers: {self._tool_parser} for tool calls, {self._reasoning_parser} for reasoning")

    def serve(self, channel: socket.socket) -> None:
        stream = channel.makefile("rb")
        while True:
            prompt_end, text, tools = wire.read(stream)
            channel.sendall(wire.encode(self._parse(prompt_end, text, tools)))

    def _parse(self, prompt_end: str, text: str, tools: list[Tool]) -> Parsed:
        reasoning = ""
        if self._reasoning_parser:
            reasoning, text = self._split_reasoning(prompt_end, text, bool(tools))
        content, calls = self._find_calls(self._tool_parser, text, tools) if tools else (text, [])
        return reasoning, content, calls

    def _split_reasoning(self, prompt_end: str, text: str, has_tools: bool) -> tuple[str, str]:
        options = {"tokenizer": self._chat.tokenizer, "tool_call_parser_active": has_tools}
        parser = ReasoningParser(self._reasoning_parser, False, force_reasoning=False, **options)
        if prompt_end.rstrip().endswith(parser.detector.think_start_token.rstrip()):
            parser = ReasoningParser(self._reasoning_parser, False, force_reasoning=True, **options)
        reasoning, rest = parser.parse_non_stream(text)
        return reasoning or "", rest or ""

    def _find_calls(
        self, name: str, text: str, tools: list[Tool]
    ) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
        """A broken call stays in the text, where the agent can see it."""
        with contextlib.suppress(Exception):  # parsers raise all sorts on text that they do not expect
            schemas = [SGLangTool.model_validate(tool) for tool in tools]
            content, found = FunctionCallParser(schemas, name, self._chat.tokenizer).parse_non_stream(text)
            calls = [(call.name, json.loads(call.parameters or "{}")) for call in found]
            if calls and all(
                isinstance(arguments, dict) and is_within_depth(arguments) for _, arguments in calls
            ):
                return content or "", calls
        return text, []

    def _choose(self, detected: str | None) -> str:
        """The first that reads a call as the template writes it. SGLang's own rules miss many models."""
        tools, arguments = [example_tool("look_up", "text")], {"text": "a b"}
        call: MessageToolCall = {
            "id": "c12345678",
            "type": "function",
            "function": {"name": "look_up", "arguments": arguments},
        }
        asked: list[Message] = [{"role": "user", "content": "?"}]
        turn: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        with contextlib.suppress(InputError):
            before = self._chat.template.render(asked, "", tools)
            after = self._chat.template.render([*asked, turn], "", tools, add_generation_prompt=False)
            ids = self._chat.encode(after)
            ids = ids[common_prefix_length(self._chat.encode(before), ids) :]
            text = (
                self._chat.decode(ids, special=True)
                .rstrip()
                .removesuffix(self._chat.tokenizer.eos_token or "")
            )
            for name in filter(None, [detected, *_USUAL_PARSERS, *FunctionCallParser.ToolCallParserEnum]):
                if self._find_calls(name, text, tools)[1] == [("look_up", arguments)]:
                    return name
        return detected or _USUAL_PARSERS[0]


def _check_name(key: str, name: str | None, known: dict[str, Any]) -> None:
    if name and name not in known:
        raise InputError(
            f"{key}: SGLang has no {name!r}{suggest(name, known) or ', only ' + ', '.join(known)}"
        )
