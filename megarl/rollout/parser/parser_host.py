"""Chooses SGLang's parsers for a chat template, and runs them in a sandbox process for `TurnParser`."""

import contextlib
import logging
import re
import socket
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser import template_detection
from sglang.srt.parser.reasoning_parser import ReasoningParser

from megarl.chat.messages import Message, MessageToolCall
from megarl.chat.tokenizer import ChatTokenizer, common_prefix_length
from megarl.chat.tools import Tool, example_tool
from megarl.config.schema.data import DataConfig
from megarl.errors import InputError, suggest
from megarl.rollout.parser.call_reader import CallReader
from megarl.rollout.parser.harmony import read_harmony
from megarl.rollout.parser.turn_parts import Call, TurnParts
from megarl.sandbox import wire

# Several parsers may read the same format, and these are preferred. The first is also the fallback.
_COMMON_TOOL_PARSERS = ("hermes", "llama3", "mistral", "pythonic", "deepseekv3")
# This one drops the text after a call, and a damaged call, so it is used only if the config names it.
_LOSSY_TOOL_PARSER = "gemma4"
_HARMONY = "gpt-oss"  # the name of both of SGLang's parsers for that format
# A parser must read these calls as the template writes them. Some strings look like other types.
_PROBE_TOOLS = [example_tool("look_up", "text")]
_PROBES = [Call("look_up", {"text": text}) for text in ("a b", "3.10", "true", "null")]


class ParserHost:
    """A parser that the config does not name is chosen to suit the chat template."""

    def __init__(
        self, folder: Path, data: DataConfig, tool_parser: str | None, reasoning_parser: str | None
    ) -> None:
        _check_parser_name("rollout.tool_call_parser", tool_parser, FunctionCallParser.ToolCallParserEnum)
        _check_parser_name("rollout.reasoning_parser", reasoning_parser, ReasoningParser.DetectorMap)
        logging.getLogger("sglang").setLevel(logging.CRITICAL)  # a model in training writes many broken calls
        envs.SGLANG_FORWARD_UNKNOWN_TOOLS.set(True)  # or such calls would vanish
        self._chat = ChatTokenizer(folder, data)
        source = self._chat.template.source
        always_reasons, reasoning_toggle = template_detection.detect_reasoning_pattern(source)
        model = (source, self._chat.tokenizer, reasoning_toggle, always_reasons)
        self._reasoning_parser = reasoning_parser or template_detection.detect_reasoning_parser(*model)

        # SGLang's own choice is tried first, but it is missing or wrong for many models.
        detected = template_detection.detect_tool_call_parser(*model)
        known = [detected, *_COMMON_TOOL_PARSERS, *FunctionCallParser.ToolCallParserEnum]
        automatic = [name for name in known if name and name != _LOSSY_TOOL_PARSER]
        candidates = [tool_parser] if tool_parser else automatic
        examples = [(text, call) for call in _PROBES if (text := self._render_calls([call]))]
        suitable = next((name for name in candidates if self._reads_all(name, examples)), None)
        self._tool_parser = suitable or candidates[0]
        self._unreadable_example = None if suitable else examples[0][0]
        self._one_call_only = bool(examples) and not self._render_calls(_PROBES[:2])
        print(f"Parsers: {self._tool_parser} for tool calls, {self._reasoning_parser} for reasoning")

    def serve(self, channel: socket.socket) -> None:
        stream = channel.makefile("rb")
        while True:
            channel.sendall(wire.encode(self.parse(*wire.read(stream))))

    def parse(
        self, prompt_end: str, text: str, stop_string: str, tools: list[Tool]
    ) -> tuple[TurnParts, str | None]:
        """Returns the turn's parts, and one of the template's own calls if the parser cannot read those."""
        parts = TurnParts(tools, self._one_call_only)
        self._read(self._tool_parser, prompt_end, text, stop_string, parts)
        return parts, self._unreadable_example

    def _read(self, tool_parser: str, prompt_end: str, text: str, stop_string: str, parts: TurnParts) -> None:
        if tool_parser == _HARMONY:
            read_harmony(text, parts)
            return
        reader = CallReader(tool_parser, self._chat.tokenizer)
        if self._reasoning_parser:
            parts.reasoning, text = self._split_reasoning(prompt_end, text, reader, bool(parts.tools))
        if parts.tools:
            reader.read(text, parts, stop_string)
        else:
            parts.add_text(text)

    def _split_reasoning(
        self, prompt_end: str, text: str, reader: CallReader, has_tools: bool
    ) -> tuple[str, str]:
        """Returns the turn's reasoning, and the rest of it."""
        options = {"tokenizer": self._chat.tokenizer, "tool_call_parser_active": has_tools}
        parser = ReasoningParser(self._reasoning_parser, False, force_reasoning=False, **options)
        opening, closing = parser.detector.think_start_token.strip(), parser.detector.think_end_token.strip()
        before_calls = reader.text_before_calls(text)
        if prompt_end.rstrip().endswith(opening):
            # The template wrote the opening tag, so the turn begins inside its reasoning.
            parser = ReasoningParser(self._reasoning_parser, False, force_reasoning=True, **options)
        elif text.lstrip().startswith(opening):
            text = text.lstrip()  # GLM-4.5 writes a newline first, after which SGLang would keep the tag
        elif opening not in before_calls and closing not in before_calls:
            return "", text  # some parsers would take all of it for reasoning, the calls too
        reasoning, rest = parser.parse_non_stream(text)
        return reasoning or "", rest or ""

    def _reads_all(self, tool_parser: str, examples: list[tuple[str, Call]]) -> bool:
        for text, call in examples:
            parts = TurnParts(_PROBE_TOOLS)
            self._read(tool_parser, "", text, "", parts)
            if parts.calls != [call]:
                return False
        return True

    def _render_calls(self, calls: list[Call]) -> str | None:
        """Returns what the model would sample to make the calls, or None if the template omits any."""
        chat = self._chat
        tool_calls: list[MessageToolCall] = [
            {"id": f"c{number:08}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for number, (name, arguments) in enumerate(calls)
        ]
        question: Message = {"role": "user", "content": "?"}
        for content in ("", None):  # DeepSeek's first templates write calls only beside None
            turn: Any = {"role": "assistant", "content": content, "tool_calls": tool_calls}
            with contextlib.suppress(InputError):
                prompt = chat.template.render([question], "", _PROBE_TOOLS)
                whole = chat.template.render([question, turn], "", _PROBE_TOOLS, add_generation_prompt=False)
                # A prompt that ends in <think> and a turn that begins <tool_call> part inside the tag.
                shared = re.sub(r"<[^<>]*\Z", "", whole[: common_prefix_length(prompt, whole)])
                text = whole.removeprefix(shared)
                if all(call.name in text and call.arguments["text"] in text for call in calls):
                    return text.rstrip().removesuffix(chat.tokenizer.eos_token or "")
        return None


def _check_parser_name(key: str, name: str | None, known: dict[str, Any]) -> None:
    if name and name not in known:
        hint = suggest(name, known) or f"; choose one of {', '.join(known)}"
        raise InputError(f"{key}: SGLang has no parser named {name!r}{hint}")
