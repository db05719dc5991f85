"""Turns a row into a `Prompt`, by finding the columns that hold its prompt and its answer."""

import re
import reprlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from megarl.chat.messages import Message, as_content, is_from_assistant, parts_of, text_of
from megarl.config.schema.data import DataConfig
from megarl.data.image_columns import holds_images, place_images
from megarl.data.prompt import Prompt, scalar_text, trained_turns
from megarl.data.values import (
    as_completion,
    as_ground_truth,
    as_history,
    as_messages,
    as_multiplier,
    as_object,
    without_nulls,
)
from megarl.errors import suggest

# The usual names of the columns, in order of preference.
PROMPT_NAMES = (
    "prompt",
    "messages",
    "question",
    "problem",
    "query",
    "instruction",
    "input",
    "text",
    "conversations",
)
ANSWER_NAMES = (
    "reward_model.ground_truth",
    "ground_truth",
    "answer",
    "final_answer",
    "expected_answer",
    "label",
    "target",
    "solution",
    "output",
)
# SFT prefers a whole conversation to its first question, and a worked solution to its final answer.
CONVERSATION_NAMES = tuple(dict.fromkeys(("messages", "conversations", *PROMPT_NAMES)))
COMPLETION_NAMES = tuple(dict.fromkeys(("completion", "response", "output", "solution", *ANSWER_NAMES)))

_SAVED_TURNS = re.compile(r"\s*\[\s*([\[({]|array\()")


class Column:
    """Finds the prompt's or the answer's column in one source: the configured `key`, or a usual name."""

    def __init__(self, what: str, key: str | None, usual: tuple[str, ...]) -> None:
        self.what = what
        self.key = key
        self.names = (key,) if key else usual
        self.found: str | None = None  # the name under which earlier rows had it

    def pop(self, row: dict[str, Any]) -> Any:
        """Returns the row's value, or None. A top-level column is removed from `row`."""
        for name, column, path in _matches(self.names, tuple(row)):
            if path:
                value = row[column] = as_object(row[column])
            else:
                value = row.pop(column)
            for step in path:
                value = as_object(value)
                value = value.get(step) if isinstance(value, dict) else None
            if value is None or value != value:  # pandas writes NaN for a gap
                continue
            # Otherwise a gap in one column would be filled, silently, from one that means something else.
            if self.found not in (None, name):
                raise ValueError(
                    f"the {self.what} would come from {name!r} here, but from {self.found!r} in earlier"
                    f" rows; fill the gap or set data.{self.what}_key"
                )
            self.found = name
            return value
        return None

    def describe_missing(self, row: dict[str, Any]) -> str:
        empty = [column for _, column, path in _matches(self.names, tuple(row)) if not path]
        if self.found or empty:
            return f"no {self.what}: {self.found or empty[0]!r} is missing or empty"
        columns = list(_column_names(row))
        listing = f"the columns are {', '.join(map(repr, columns)) or 'none'}"
        if self.key:
            hint = suggest(self.key, set(columns) - {self.key})
            return f"no {self.what} in {self.key!r} (data.{self.what}_key); {listing}{hint}"
        return f"no {self.what}; {listing}; set data.{self.what}_key if it is one of them"


class RowReader:
    """Turns the rows of one source into prompts. A bad row raises ValueError."""

    def __init__(self, config: DataConfig, data_source: str, require_answer: bool = False) -> None:
        self.prompt = Column("prompt", config.prompt_key, PROMPT_NAMES)
        self.answer = Column("answer", config.answer_key, ANSWER_NAMES)
        self.raw_answer: Any = None  # the last row's answer as the file has it, for the row checks
        self._config = config
        self._data_source = data_source
        self._require_answer = require_answer

    def read(self, row: Any) -> Prompt:
        if not isinstance(row, dict):
            raise ValueError(f"a row must be an object with named columns, not {reprlib.repr(row)}")
        rest = dict(row)
        if (prompt := self.prompt.pop(rest)) is None:
            raise ValueError(self.prompt.describe_missing(row))
        messages, answer = self._read_turns(self._read_prompt(prompt, rest), row, rest)
        messages = self._add_system_prompt_and_suffix(self._add_images(messages, rest))

        data_source = _pop(rest, "data_source", "")
        multiplier = _pop(rest, "loss_multiplier", 1.0)
        for name in (
            "metadata",
            "extra_info",
        ):  # as in slime and verl, whose reward functions read these keys
            if isinstance(nested := as_object(rest.get(name)), dict):
                del rest[name]
                rest |= without_nulls(nested)
        as_text = self._config.answers_as_text
        return Prompt(
            messages=messages,
            ground_truth=None if answer is None else as_ground_truth(answer, as_text=as_text),
            data_source=str(data_source) or self._data_source,
            extra_info=without_nulls(rest),
            loss_multiplier=as_multiplier(multiplier),
        )

    def _read_prompt(self, prompt: Any, rest: dict[str, Any]) -> list[Message]:
        """Adds the parts of a prompt that Alpaca and ShareGPT keep in other columns, which leave `rest`."""
        if self.prompt.key or not self._has_prompt_in_parts():
            return as_messages(prompt)
        if not self._config.join_prompt_columns:
            if self.prompt.found == "instruction" and rest.get("input"):
                raise ValueError("'input' is a part of the prompt; set data.join_prompt_columns=true")
            return as_messages(prompt)
        if self.prompt.found == "instruction" and (text := _pop_text(rest, "input")):
            if not isinstance(prompt, str):
                raise ValueError("'instruction' must be text to be joined with 'input'; set data.prompt_key")
            prompt = f"{prompt}\n{text}"
        messages = as_messages(prompt)
        system = messages[:1] if messages[0]["role"] == "system" else []
        messages = messages[len(system) :]
        for name in ("system", "system_prompt"):
            if text := _pop_text(rest, name):
                if system and text_of(system[0]).strip() != text.strip():
                    raise ValueError(
                        f"{name!r} is a second system message; remove it, or set data.prompt_key"
                    )
                system = system or as_messages([{"role": "system", "content": text}])
        history = as_history(_pop(rest, "history", [])) if _holds_turns(_get(rest, "history")) else []
        return system + history + messages

    def _has_prompt_in_parts(self) -> bool:
        """In other rows, a column such as `system` may be meant for the reward function."""
        return self.prompt.found in ("instruction", "conversations")

    def _read_turns(
        self, messages: list[Message], row: dict[str, Any], rest: dict[str, Any]
    ) -> tuple[list[Message], Any]:
        """Returns all messages and the answer. The answer's column is removed from `rest`."""
        if messages[-1]["role"] == "assistant":
            raise ValueError(
                "the prompt ends with the assistant's turn, which is for the model to write; "
                "algorithm.objective=sft trains on such rows"
            )
        answer = self.raw_answer = self.answer.pop(rest)
        if self._require_answer and (answer is None or (isinstance(answer, str) and not answer.strip())):
            raise ValueError(self.answer.describe_missing(row))
        return messages, answer

    def _add_images(self, messages: list[Message], rest: dict[str, Any]) -> list[Message]:
        """The images' column is removed from `rest`."""
        for _, column, inside in _matches(tuple(self._config.image_key), tuple(rest)):
            if not inside and holds_images(rest[column], messages):
                return place_images(messages, column, rest.pop(column))
        return messages

    def _add_system_prompt_and_suffix(self, messages: list[Message]) -> list[Message]:
        if self._config.prompt_suffix:
            user_messages = [message for message in messages if message["role"] == "user"]
            if not user_messages:
                raise ValueError("the prompt has no user message for data.prompt_suffix")
            last = user_messages[-1]
            last["content"] = as_content(
                [*parts_of(last), {"type": "text", "text": self._config.prompt_suffix}]
            )
        if self._config.system_prompt and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return messages


class SFTRowReader(RowReader):
    """Reads rows for SFT, where each prompt's messages must end with the assistant's turn."""

    def __init__(self, config: DataConfig, data_source: str) -> None:
        super().__init__(config, data_source)
        self.prompt = Column("prompt", config.prompt_key, CONVERSATION_NAMES)
        self.answer = Column("answer", config.answer_key, COMPLETION_NAMES)

    def _has_prompt_in_parts(self) -> bool:
        return True

    def _read_turns(
        self, messages: list[Message], row: dict[str, Any], rest: dict[str, Any]
    ) -> tuple[list[Message], Any]:
        messages = _normalize_assistant_role(messages)
        self.raw_answer = None
        if messages[-1]["role"] != "assistant":
            self.raw_answer = self.answer.pop(rest)
            if self.raw_answer is None:
                raise ValueError(
                    f"the assistant does not have the last turn, and {self.answer.describe_missing(row)}"
                )
            messages += _normalize_assistant_role(as_completion(self.raw_answer))
        if messages[-1]["role"] != "assistant":
            raise ValueError("the completion must end with the assistant's turn")
        if not trained_turns(messages):
            raise ValueError(
                "no turn trains: an assistant turn must follow another message, and not have a weight of 0"
            )
        return messages, None


def _normalize_assistant_role(messages: list[Message]) -> list[Message]:
    """Renames roles such as "gpt" and "model" to "assistant"."""
    return [m | {"role": "assistant"} if is_from_assistant(m) else m for m in messages]


def header_score(config: DataConfig, cells: list[str]) -> int:
    """Rates cells as a CSV header: 0 without a prompt column, 1 with one, 2 with an answer column too."""
    prompt_names = (config.prompt_key,) if config.prompt_key else CONVERSATION_NAMES
    answer_names = (config.answer_key,) if config.answer_key else COMPLETION_NAMES
    if not _matches(prompt_names, tuple(cells)):
        return 0
    return 2 if _matches(answer_names, tuple(cells)) else 1


def _pop(row: dict[str, Any], name: str, default: Any) -> Any:
    for _, column, _ in _matches((name,), tuple(row)):
        value = row.pop(column)
        if value is not None and value == value:  # not NaN
            return value
    return default


def _get(row: dict[str, Any], name: str) -> Any:
    return next((row[column] for _, column, _ in _matches((name,), tuple(row))), None)


def _pop_text(row: dict[str, Any], name: str) -> str:
    """An empty column stays in the row, where the fingerprints of earlier runs have it."""
    value = _get(row, name)
    if value is None or value != value or value in ("", [], {}):
        return ""
    if isinstance(value, list | dict):
        raise ValueError(f"{name!r} is a part of the prompt, so it must be text; or set data.prompt_key")
    return scalar_text(_pop(row, name, ""))


def _holds_turns(value: Any) -> bool:
    """Tells earlier turns from a `history` that is prose, such as a patient's."""
    return bool(value) if isinstance(value, list) else bool(_SAVED_TURNS.match(str(value)))


@lru_cache(maxsize=1024)
def _matches(names: tuple[str, ...], columns: tuple[str, ...]) -> list[tuple[str, str, list[str]]]:
    """Returns (name, top-level column, path inside that column) for each of `names` that `columns` has."""
    spellings = {_normalize_name(column): column for column in columns}
    matches = []
    for name in names:
        top, *path = name.split(".")
        for wanted, inside in ((name, []), (top, path)):  # a flattened table has the dot in its header
            column = wanted if wanted in columns else spellings.get(_normalize_name(wanted))
            if column:
                matches.append((name, column, inside))
                break
    return matches


def _normalize_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _column_names(row: dict[str, Any]) -> Iterable[str]:
    for name, value in row.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in list(value)[:8])
