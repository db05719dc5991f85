"""Finds where each tool call begins and ends in a turn.

Given a whole turn, most of SGLang's parsers drop whatever follows the first call and is not a good call.
So each gets one call at a time, and the text around the calls never passes through it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

QUOTED = r"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+')"""  # a string in JSON or Python


def _escape_tags(call: str) -> str:
    """Writes `<` in JSON strings as an escape, or SGLang would take a tag there for the end of the call."""

    def escape(string: re.Match[str]) -> str:
        return re.sub(r"(\\.)|<", lambda match: match[1] or r"\u003c", string[0])

    return re.sub(QUOTED, escape, call)


@dataclass(frozen=True)
class CallMarkup:
    """The delimiters of one format of tool calls, as regular expressions."""

    opening: str
    closing: str | None = None  # without one, the opening ends in a bracket, and the call ends with its pair
    # An argument, in a format that writes strings without quotes. It has the groups `key` and `value`.
    raw_argument: str | None = None
    required: str = ""  # what a call must hold, in a place where SGLang would pass over anything
    for_sglang: Callable[[str], str] = _escape_tags  # respells a call in the way that the parser expects

    def spans(self, text: str) -> Iterator[tuple[int, int, bool]]:
        """Yields each call's start, its end, and whether it is closed. An open one runs up to the next."""
        openings = re.compile(self.opening)
        # Strings are matched first, so that a delimiter inside one does not count.
        string = self.raw_argument or QUOTED
        closing, bracket = (self.closing, "(?!)") if self.closing else (r"[\]}]", r"[\[{]")
        delimiters = re.compile(
            f"{string}|(?P<closing>{closing})|(?P<next_call>{self.opening})|(?P<bracket>{bracket})"
        )
        end = 0
        while opening := openings.search(text, end):
            end, depth = len(text), 1
            for delimiter in delimiters.finditer(text, opening.end()):
                if delimiter["next_call"]:
                    end = delimiter.start()
                    break
                depth += bool(delimiter["bracket"]) - bool(delimiter["closing"])
                if depth == 0:
                    end = delimiter.end()
                    break
            yield opening.start(), end, depth == 0


def _in_section(section_start: str, start: str, end: str, section_end: str) -> CallMarkup:
    """For a format that has one more pair of tags around all the calls of a turn."""
    section, call = re.escape(section_start), re.escape(start)
    return CallMarkup(
        opening=rf"{section}(?:\s*{call})?|{call}",
        closing=rf"{re.escape(end)}(?:\s*{re.escape(section_end)})?",
        for_sglang=lambda text: section_start + _escape_tags(text.removeprefix(section_start)),
    )


def _raw_argument(key_markup: str, value_start: str, value_end: str) -> str:
    """A value never holds the start of another, so one that is left open does not swallow the next."""
    return rf"{key_markup}(?P<value>(?s:(?!{value_start}).)*?){value_end}"


_HERMES = CallMarkup("<tool_call>", "</tool_call>")
_GLM = CallMarkup(
    "<tool_call>",
    "</tool_call>",
    _raw_argument(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>", "<arg_value>", "</arg_value>"),
)
_QWEN3_CODER = CallMarkup(
    "<tool_call>",
    "</tool_call>",
    _raw_argument(r"<parameter=(?P<key>[^<>]*)>\n?", "<parameter=", r"\n?</parameter>"),
)
# DeepSeek's tags have full-width bars.
_DEEPSEEK = _in_section(
    "<\uff5ctool▁calls▁begin\uff5c>",
    "<\uff5ctool▁call▁begin\uff5c>",
    "<\uff5ctool▁call▁end\uff5c>",
    "<\uff5ctool▁calls▁end\uff5c>",
)
_KIMI = _in_section(
    "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"
)
# Llama's call is bare JSON, at the start of the turn or straight after another. Its first key tells it from
# an answer in JSON.
_LLAMA = CallMarkup(
    r"""<\|python_tag\|>\s*\{?|(?:\A|(?<=\})[;\n])\s*\{(?=\s*["'](?:name|type|parameters)["'])""",
    for_sglang=lambda text: _escape_tags(text.removeprefix("<|python_tag|>").lstrip("; \n")),
)
# SGLang insists on a space before the list, which Mistral Nemo does not write.
_MISTRAL = CallMarkup(
    r"\[TOOL_CALLS\](?:\s*\[|[\w.-]+\[ARGS\]\s*\{)?",
    for_sglang=lambda text: re.sub(r"\A\[TOOL_CALLS\]\s*\[", "[TOOL_CALLS] [", text),
)
PYTHONIC = CallMarkup(r"\[(?=\w+\((?:\w+=|\)))", for_sglang=str)

# By the name of SGLang's parser.
CALL_MARKUP = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), _HERMES),
    **dict.fromkeys(("glm", "glm45", "glm47"), _GLM),
    **dict.fromkeys(("qwen3_coder", "step3p5", "nanbeige"), _QWEN3_CODER),
    "deepseekv3": replace(_DEEPSEEK, required="call▁begin\uff5c>function<\uff5ctool▁sep"),
    "deepseekv31": _DEEPSEEK,
    "kimi_k2": _KIMI,
    "llama3": _LLAMA,
    "mistral": _MISTRAL,
    "pythonic": PYTHONIC,
}
