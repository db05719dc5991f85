"""Finds rows that would not train as their author meant, such as those with images or damaged LaTeX.

Which checks apply depends on what the run does with a row. `suspect_rows.py` reports what they find.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema.data import DataConfig
from megarl.data.formats.rows import BadRow, CsvCell, Location
from megarl.data.formats.spreadsheets import SpreadsheetCheck
from megarl.data.latex import lost_backslashes
from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import RowProblem, SuspectRows

# The media columns of verl, slime and TRL, each with the placeholder that marks an item in the text.
_MEDIA_MARKS = {name: f"<{kind}>" for kind in ("image", "video", "audio") for name in (kind, f"{kind}s")}
_MEDIA_TEXT = re.compile(
    r"""\bdata:(image|video|audio)/|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|webm|wav|mp3|flac)(['"?]|$)"""
    r"""|['"]bytes['"]: b['"]""",
    re.IGNORECASE,
)
_SCHEMA_KEY = re.compile(r"""(name|title|function|description|parameters)["']\s*:""")
_AGENT_LOOP_KEYS = ("tools_kwargs", "interaction_kwargs")  # in verl's `extra_info`
_RESERVED_KEYS = ("truncated", "response_tokens")  # megarl adds these to a reward function's `extra_info`
_NEEDS_TURNS = "set rollout.agent or rollout.environment, which find it in prompt.extra_info"


@dataclass(frozen=True)
class RowConsumers:
    """What will read the rows, besides the model."""

    maths_grader: str | None = None  # the name of a built-in reward that compares responses with the answers
    # Gets a row's answer and `extra_info`, and raises ValueError if the reward cannot use them.
    check_answer: Callable[[Any, dict[str, Any]], None] | None = None
    answer_is_tests: bool = False
    has_own_reward: bool = False  # a reward function of the user's own
    has_turns: bool = False  # an environment or an agent


class RowChecker:
    """Checks the rows of one source. Call `check` for each row, and then `report`."""

    def __init__(self, source: str, config: DataConfig, consumers: RowConsumers, *, supervised: bool) -> None:
        self._config = config
        self._consumers = consumers
        self._supervised = supervised
        self._suspects = SuspectRows(source)
        self._spreadsheet = SpreadsheetCheck(consumers.maths_grader)

    def check(self, location: Location, prompt: Prompt, raw_answer: Any) -> None:
        if not prompt.loss_multiplier:  # the row is not used
            return
        if self._consumers.check_answer:
            try:
                self._consumers.check_answer(prompt.ground_truth, prompt.extra_info)
            except ValueError as error:
                raise BadRow(location, str(error)) from None
        for problem in self._problems(location, prompt, raw_answer):
            self._suspects.add(location, problem)

    def report(self) -> None:
        for location, problem in self._spreadsheet.ambiguous_answers():
            self._suspects.add(location, problem)
        self._suspects.report(strict=self._config.strict)

    def _problems(self, location: Location, prompt: Prompt, raw_answer: Any) -> Iterator[RowProblem]:
        yield from _unseen_media(prompt)
        with_latex = replace(prompt, ground_truth=None) if self._consumers.answer_is_tests else prompt
        yield from lost_backslashes(with_latex, answer_is_formula=bool(self._consumers.maths_grader))
        if not self._consumers.has_turns:  # an environment or an agent may read these columns in its own way
            yield from _unreadable_tools(prompt)
            if not self._supervised:
                yield from _needs_agent_loop(prompt)
        if self._consumers.has_own_reward:
            yield from _overwritten_keys(prompt)
        if isinstance(raw_answer, CsvCell):
            user_texts = [message["content"] for message in prompt.messages if message["role"] == "user"]
            question = user_texts[-1].removesuffix(self._config.prompt_suffix) if user_texts else ""
            yield from self._spreadsheet.check(location, question, raw_answer)


def _unseen_media(prompt: Prompt) -> Iterator[RowProblem]:
    cause = "holds media that the model would never see, as megarl trains on text only"
    for holder in (prompt.extra_info, *prompt.messages):
        for name, value in holder.items():
            if name not in _MEDIA_MARKS or _is_empty(value):
                continue
            mark = _MEDIA_MARKS[name]
            if any(mark in message["content"] for message in prompt.messages):
                yield RowProblem(
                    name, f"{cause}: {mark} would stay in the prompt as plain text", "leave these rows out"
                )
            elif _holds_media(value):
                yield RowProblem(
                    name, cause, "leave these rows out, or rename it if only your own code reads it"
                )


def _needs_agent_loop(prompt: Prompt) -> Iterator[RowProblem]:
    """Finds the columns with which a row of verl's asks for a multi-turn rollout."""
    info = prompt.extra_info
    cause = "asks for turns with tools or a user, but the run would sample only one"
    name = info.get("agent_name")
    # Other data sets use `agent_name` for the name of a speaker.
    is_verls = isinstance(name, str) and ("reward_model" in info or name.endswith("_agent"))
    if is_verls and name and "single_turn" not in name:
        yield RowProblem(f"agent_name: {name}", cause, _NEEDS_TURNS)
    for key in _AGENT_LOOP_KEYS:
        if key in info and not _is_empty(info[key]):
            yield RowProblem(key, cause, _NEEDS_TURNS)


def _unreadable_tools(prompt: Prompt) -> Iterator[RowProblem]:
    tools = prompt.extra_info.get("tools")
    if tools is not None and _SCHEMA_KEY.search(str(tools)) and not prompt.tools:
        yield RowProblem(
            str(tools),
            "in `tools` is not a list of functions' schemas, so the model gets no tools",
            "give each a name and parameters, or rename the column if it means something else",
        )


def _overwritten_keys(prompt: Prompt) -> Iterator[RowProblem]:
    for key in _RESERVED_KEYS:
        if key in prompt.extra_info:
            cause = "would not reach the reward function: that key of extra_info describes the response"
            yield RowProblem(key, cause, "rename it")


def _is_empty(value: Any) -> bool:
    """Nested nulls count as empty too: Parquet and CSV leave them where only other rows have a value."""
    if isinstance(value, list | dict):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def _holds_media(value: Any) -> bool:
    """Tells real media from other values of such a column, like the name of a Docker image."""
    if isinstance(value, list | dict):
        return any(map(_holds_media, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return bool(_MEDIA_TEXT.search(value))
    return not isinstance(value, int | float | None)  # bytes, or what `datasets` has decoded
