"""Finds rows that would not train as their author meant, such as those with audio or damaged LaTeX.

Which checks apply depends on what the run does with a row. `suspect_rows.py` reports what they find.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.chat.messages import images_of, text_of
from megarl.config.schema.data import DataConfig
from megarl.data.formats.rows import BadRow, CsvCell, Location
from megarl.data.formats.spreadsheets import SpreadsheetCheck
from megarl.data.image_columns import IMAGE_MARK, count_marks, holds_media
from megarl.data.latex import lost_backslashes
from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import RowProblem, SuspectRows
from megarl.data.values import is_empty

# The media columns of verl, slime and TRL, each with the placeholder that marks an item in the text.
_MEDIA_MARKS = {name: f"<{kind}>" for kind in ("image", "video", "audio") for name in (kind, f"{kind}s")}
_SCHEMA_KEY = re.compile(r"""(name|title|function|description|parameters)["']\s*:""")
_AGENT_LOOP_KEYS = ("tools_kwargs", "interaction_kwargs")  # in verl's `extra_info`
_RESERVED_KEYS = ("truncated", "response_tokens")  # megarl adds these to a reward function's `extra_info`
_NEEDS_TURNS = "set rollout.agent or rollout.environment, which find it in prompt.extra_info"
_UNFILLED_MARK = RowProblem(IMAGE_MARK, "marks an image, but the row has none", "add it, or remove the mark")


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
        # `<image>` in a row without images is a mistake only if the source's other rows have some.
        self._has_images = False
        self._unfilled_marks = SuspectRows(source)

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
        if images_of(prompt.messages):
            self._has_images = True
        elif count_marks(prompt.messages):
            self._unfilled_marks.add(location, _UNFILLED_MARK)

    def report(self) -> None:
        for location, problem in self._spreadsheet.ambiguous_answers():
            self._suspects.add(location, problem)
        self._suspects.report(strict=self._config.strict)
        if self._has_images:
            self._unfilled_marks.report(strict=self._config.strict)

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
            user_texts = [text_of(message) for message in prompt.messages if message["role"] == "user"]
            question = user_texts[-1].removesuffix(self._config.prompt_suffix) if user_texts else ""
            yield from self._spreadsheet.check(location, question, raw_answer)


def _unseen_media(prompt: Prompt) -> Iterator[RowProblem]:
    cause = "holds media that the model would never see"
    texts = [text_of(message) for message in prompt.messages]
    has_image_mark = any(IMAGE_MARK in text for text in texts)
    for holder in (prompt.extra_info, *prompt.messages):
        for name, value in holder.items():
            mark = _MEDIA_MARKS.get(name)
            if mark is None and has_image_mark and holder is prompt.extra_info and holds_media(value):
                mark = IMAGE_MARK
            if mark is None or is_empty(value):
                continue
            fix = f"leave these rows out, as megarl cannot train on {mark.strip('<>')}"
            if mark == IMAGE_MARK:
                fix = "give images as parts of the content, or in the column that data.image_key names"
            if any(mark in text for text in texts):
                yield RowProblem(name, f"{cause}: {mark} would stay in the prompt as plain text", fix)
            elif holds_media(value):
                yield RowProblem(name, cause, f"{fix}, or rename it if only your own code reads it")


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
        if key in info and not is_empty(info[key]):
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
