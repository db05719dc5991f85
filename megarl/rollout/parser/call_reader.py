"""Reads a turn's tool calls with one of SGLang's parsers, and keeps all that is not a call as text."""

import json
import re
from typing import Any

from sglang.srt.entrypoints.openai.protocol import Tool as SGLangTool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.function_call.utils import get_schema_properties

from megarl.chat.tools import Tool
from megarl.rollout.parser.call_markup import CALL_MARKUP, PYTHONIC, QUOTED
from megarl.rollout.parser.raw_arguments import typed_value
from megarl.rollout.parser.turn_parts import Call, TurnParts

_ENVELOPE_KEYS = {"name", "arguments", "parameters", "id", "type"}  # of the JSON around a call's arguments


class CallReader:
    def __init__(self, parser_name: str, tokenizer: Any) -> None:
        self._parser_name = parser_name
        self._tokenizer = tokenizer
        self._markup = CALL_MARKUP.get(parser_name)

    def text_before_calls(self, text: str) -> str:
        opening = re.search(self._markup.opening, text) if self._markup else None
        return text[: opening.start()] if opening else text

    def read(self, text: str, parts: TurnParts, stop_string: str = "") -> None:
        """Adds the text and its calls to `parts`. The stop string that ended it may close its last call."""
        markup = self._markup
        if markup is None:
            self._read_unknown_format(text, parts)
            return
        position = 0
        for start, end, is_closed in markup.spans(text):
            call = text[start:end]
            if not is_closed and end == len(text) and stop_string.strip() == markup.closing:
                call, is_closed = call + stop_string, True
            parts.add_text(text[position:start])
            # JSON shows by itself whether it is whole. Other arguments may have been cut off unnoticed.
            is_readable = is_closed or not markup.raw_argument
            parts.add_calls(self._read_call(call, parts.tools) if is_readable else [], text[start:end])
            position = end
        parts.add_text(text[position:])

    def _read_call(self, text: str, tools: list[Tool]) -> list[Call]:
        """Returns nothing unless the whole text is read. A few formats have a list of calls in it."""
        markup = self._markup
        assert markup is not None
        if markup.required not in text:
            return []
        try:
            if markup.raw_argument:
                return self._read_raw_arguments(text, markup.raw_argument, tools)
            rest, calls = self._run_sglang(markup.for_sglang(text), tools)
            return [] if rest.strip() or self._skipped_something(text, calls) else calls
        except Exception:  # parsers raise all sorts on text or schemas that they do not expect
            return []

    def _read_raw_arguments(self, text: str, pattern: str, tools: list[Tool]) -> list[Call]:
        """SGLang gets the call without its arguments, as it would change them."""
        bare_call = re.sub(pattern, "", text)
        _, [(name, stray_arguments)] = self._run_sglang(bare_call, tools)
        stray_text = re.sub(rf"</?\w+(={re.escape(name)})?>", "", bare_call).strip().removeprefix(name)
        if stray_arguments or stray_text:
            return []
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        parameters = functions[name].get("parameters") or {}
        schemas = get_schema_properties(parameters)
        arguments = {}
        for argument in re.finditer(pattern, text):
            key = argument["key"].strip()
            if key in arguments:
                return []
            arguments[key] = typed_value(argument["value"], schemas.get(key), parameters)
        return [Call(name, arguments)]

    def _skipped_something(self, text: str, calls: list[Call]) -> bool:
        """SGLang passes over a call in a list that it cannot read, and over keys that it does not know."""
        if self._markup is PYTHONIC:
            return len(re.findall(r"\w\(", re.sub(QUOTED, "", text))) != len(calls)
        read_keys = _json_keys(json.dumps([call.arguments for call in calls]))
        return not _json_keys(text) <= read_keys | _ENVELOPE_KEYS

    def _read_unknown_format(self, text: str, parts: TurnParts) -> None:
        """Gives SGLang the whole turn, for a format of which megarl does not know the delimiters."""
        try:
            content, calls = self._run_sglang(text, parts.tools)
        except Exception:
            content, calls = "", []
        if not calls and content.strip() == text.strip():
            parts.add_text(text)
            return
        parts.add_calls(calls, text)
        if parts.calls:
            parts.add_text(content)

    def _run_sglang(self, text: str, tools: list[Tool]) -> tuple[str, list[Call]]:
        schemas = [SGLangTool.model_validate(tool) for tool in tools]
        rest, found = FunctionCallParser(schemas, self._parser_name, self._tokenizer).parse_non_stream(text)
        return rest or "", [Call(call.name, json.loads(call.parameters or "{}")) for call in found]


def _json_keys(text: str) -> set[str]:
    strings = re.findall(rf"({QUOTED})(\s*:)?", text)
    return {json.loads(string) for string, colon in strings if colon and string.startswith('"')}
