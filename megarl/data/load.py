"""Sources, read into one data set."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import overload

from megarl.config.schema import DataConfig
from megarl.data.columns import RowReader
from megarl.data.doubts import Doubts
from megarl.data.prompt import Prompt
from megarl.data.rows import TOO_DEEP, BadRow
from megarl.data.sources import Source, open_source
from megarl.errors import InputError


@dataclass(frozen=True)
class Reading:
    """How one source was read."""

    source: str
    prompt_column: str
    answer_column: str | None
    answers_made_text: int  # that were stored as numbers or the like


def load_prompts(
    sources: Sequence[str], config: DataConfig, *, key: str = "data.train", require_answer: bool = False
) -> "PackedPrompts":
    """The prompts of all sources, in order. `key` is the setting that named them, for messages."""
    if not sources:
        raise InputError(f"{key}: no prompts are given; name a file, or a task such as arithmetic:train")
    # Every name is checked before the first file is read, which may take a while.
    opened = [(spec, open_source(spec, config, key)) for spec in sources]
    prompts = PackedPrompts()
    for spec, source in opened:
        before = len(prompts)
        try:
            prompts.readings.append(_read_into(prompts, spec, source, config, require_answer))
        except BadRow as error:
            raise InputError(f"{spec}, {source.unit} {error.number}: {error}") from None
        if len(prompts) == before:
            raise InputError(f"{key}: {spec} holds no prompts")
    return prompts


def _read_into(
    prompts: "PackedPrompts", spec: str, source: Source, config: DataConfig, require_answer: bool
) -> Reading:
    if source.generated:  # the keys describe the user's files, which may be mixed with a task
        config = config.model_copy(update={"prompt_key": None, "answer_key": None})
    reader = RowReader(config, source.name, require_answer)
    doubts = Doubts(spec, source.unit, config.prompt_suffix)
    first, made_text = None, 0
    for number, row in source.rows:
        first = first or (number, row)
        try:
            prompts.append(prompt := reader.read(row))
        except ValueError as error:
            raise BadRow(number, str(error)) from None
        except RecursionError:
            raise BadRow(number, TOO_DEEP) from None
        doubts.look_at(number, prompt, reader.stored_answer)
        if isinstance(prompt.ground_truth, str) and not isinstance(reader.stored_answer, str):
            made_text += 1
    if first and config.answer_key and not reader.answer.found:
        raise BadRow(first[0], reader.answer.missing(first[1]))
    doubts.warn()
    return Reading(spec, str(reader.prompt.found), reader.answer.found, made_text)


class PackedPrompts(Sequence[Prompt]):
    """Prompts held as bytes: far smaller than the objects, and no work for the garbage collector.

    Each access builds a new prompt, so code that edits its messages does not change the next epoch.
    """

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.task = ""  # the name that its prompts carry
        self._rows: list[bytes] = []

    def append(self, p: Prompt) -> None:
        fields = (p.messages, p.ground_truth, p.data_source, p.extra_info, p.loss_multiplier, len(self._rows))
        self._rows.append(pickle.dumps(fields))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self._unpack(row) for row in self._rows[index]]
        return self._unpack(self._rows[index])

    def _unpack(self, row: bytes) -> Prompt:
        return replace(Prompt(*pickle.loads(row)), task=self.task)
