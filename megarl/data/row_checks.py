"""Which doubts a row raises, given what the run will do with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.config.schema import DataConfig
from megarl.data import unusable
from megarl.data.formats.rows import Cell
from megarl.data.formats.spreadsheets import SpreadsheetCheck
from megarl.data.latex import lost_backslashes
from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import Doubt, Doubts


@dataclass(frozen=True)
class RowConsumers:
    """What reads the rows, besides the model."""

    maths_grader: str | None = None  # the built-in that compares responses with the answers
    has_own_reward: bool = False
    has_turns: bool = False  # an environment or an agent


class RowChecker:
    """For the rows of one source."""

    def __init__(
        self, source: str, unit: str, config: DataConfig, use: RowConsumers, *, supervised: bool
    ) -> None:
        self._config, self._use, self._supervised = config, use, supervised
        self._doubts = Doubts(source, unit)
        self._spreadsheet = SpreadsheetCheck(use.maths_grader)

    def look_at(self, number: int, prompt: Prompt, stored_answer: Any) -> None:
        if prompt.loss_multiplier:  # otherwise the row is not used
            for doubt in self._find(number, prompt, stored_answer):
                self._doubts.add(number, doubt)

    def finish(self) -> None:
        for number, doubt in self._spreadsheet.doubts_at_end():
            self._doubts.add(number, doubt)
        self._doubts.report(strict=self._config.strict)

    def _find(self, number: int, prompt: Prompt, stored_answer: Any) -> Iterator[Doubt]:
        yield from unusable.media(prompt)
        yield from lost_backslashes(prompt, answer_is_formula=bool(self._use.maths_grader))
        if not self._use.has_turns:
            yield from unusable.unreadable_tools(prompt)
            if not self._supervised:
                yield from unusable.agent_loop(prompt)
        if self._use.has_own_reward:
            yield from unusable.replaced_keys(prompt)
        if isinstance(stored_answer, Cell):
            asked = [message["content"] for message in prompt.messages if message["role"] == "user"]
            question = "".join(asked[-1:]).removesuffix(self._config.prompt_suffix)
            yield from self._spreadsheet.doubts(number, question, stored_answer)
