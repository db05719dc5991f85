"""Sources, read into one data set."""

import bisect
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

from megarl.config.schema import DataConfig
from megarl.data.columns import ExampleReader, RowReader
from megarl.data.formats.opening import Source, open_rows
from megarl.data.formats.rows import TOO_DEEP, BadRow
from megarl.data.prompt import Prompt
from megarl.data.row_checks import RowChecker, RowConsumers
from megarl.errors import InputError
from megarl.utils.files import name_file_on_error

_BYTES_IN_MEMORY = 2**27


@dataclass(frozen=True)
class Reading:
    """How one source was read."""

    source: str
    prompt_column: str
    answer_column: str | None
    unit: str  # what its rows' numbers count
    end: int  # the index after its last prompt


def load_prompts(
    sources: Sequence[str],
    config: DataConfig,
    *,
    key: str = "data.train",
    require_answer: bool = False,
    supervised: bool = False,
    use: RowConsumers | None = None,
) -> "PromptDataset":
    """The prompts of all sources, in order. `key` is the setting that named them, for messages.

    If `supervised`, each prompt's messages end with the assistant's answer.
    """
    if not sources:
        raise InputError(f"{key}: no prompts are given; name a file, or a task such as arithmetic:train")
    # Every name is checked before the first file is read, which may take a while.
    opened = [(spec, open_rows(spec, config, key)) for spec in sources]
    prompts = PromptDataset()
    for spec, source in opened:
        before = len(prompts)
        # The keys describe the user's files, which may be mixed with a task.
        own = (
            config.model_copy(update={"prompt_key": None, "answer_key": None}) if source.generated else config
        )
        reader = (
            ExampleReader(own, source.name) if supervised else RowReader(own, source.name, require_answer)
        )
        checker = RowChecker(spec, source.unit, own, use or RowConsumers(), supervised=supervised)
        try:
            prompts.readings.append(_read_into(prompts, spec, source, own, reader, checker))
        except BadRow as error:
            raise InputError(f"{spec}, {source.unit} {error.number}: {error}") from None
        if len(prompts) == before:
            raise InputError(f"{key}: {spec} holds no prompts")
    return prompts


def _read_into(
    prompts: "PromptDataset",
    spec: str,
    source: Source,
    config: DataConfig,
    reader: RowReader,
    checker: RowChecker,
) -> Reading:
    first = None
    for number, row in source.rows:
        first = first or (number, row)
        try:
            prompts.append(prompt := reader.read(row), number)
        except ValueError as error:
            raise BadRow(number, str(error)) from None
        except RecursionError:
            raise BadRow(number, TOO_DEEP) from None
        if not source.generated:
            checker.look_at(number, prompt, reader.stored_answer)
    if first and config.answer_key and not reader.answer.found:
        raise BadRow(first[0], reader.answer.missing(first[1]))
    checker.finish()
    return Reading(spec, str(reader.prompt.found), reader.answer.found, source.unit, len(prompts))


class PromptDataset(Sequence[Prompt]):
    """Prompts held as bytes: far smaller than the objects. Those of a large data set go to a temporary file.

    Each access builds a new prompt, so code that edits its messages does not change the next epoch.
    """

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.task = ""  # the name that its prompts carry
        self._rows = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._rows.close)
        self._offsets = array("q", [0])

    def append(self, p: Prompt, number: int) -> None:
        """`number` is its line or row in the source."""
        fields = (p.messages, p.ground_truth, p.data_source, p.extra_info, p.loss_multiplier, len(self))
        self._rows.seek(self._offsets[-1])
        with name_file_on_error(Path(tempfile.gettempdir())):
            self._rows.write(pickle.dumps((*fields, number)))
        self._offsets.append(self._rows.tell())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if isinstance(index, slice):
            return [self._unpack(place) for place in range(len(self))[index]]
        return self._unpack(range(len(self))[index])

    def _unpack(self, place: int) -> Prompt:
        self._rows.seek(self._offsets[place])
        row = self._rows.read(self._offsets[place + 1] - self._offsets[place])
        *fields, number = pickle.loads(row)
        reading = self.readings[bisect.bisect_right(self.readings, place, key=lambda each: each.end)]
        return replace(Prompt(*fields), task=self.task, origin=f"{reading.source}, {reading.unit} {number}")
