"""Sources, read into one data set."""

import pickle
from collections.abc import Iterator, Sequence
from typing import overload

from megarl.config.schema import DataConfig
from megarl.data.columns import RowReader
from megarl.data.prompt import Prompt
from megarl.data.sources import Source, open_source
from megarl.data.text import BadRow
from megarl.errors import InputError


def load_prompts(
    sources: Sequence[str], config: DataConfig, *, key: str = "data.train", require_answer: bool = False
) -> Sequence[Prompt]:
    """The prompts of all sources, in order. `key` is the setting that named them, for messages."""
    if not sources:
        raise InputError(f"{key}: no prompts are given; name a file, or a task such as arithmetic:train")
    # Every name is checked before the first file is read, which may take a while.
    opened = [(spec, open_source(spec, config.max_row_bytes, key)) for spec in sources]
    prompts = PackedPrompts()
    for spec, source in opened:
        before = len(prompts)
        try:
            for prompt in _read(source, config, require_answer):
                prompts.append(prompt)
        except BadRow as error:
            raise InputError(f"{spec}, {source.unit} {error.number}: {error}") from None
        if len(prompts) == before:
            raise InputError(f"{key}: {spec} holds no prompts")
    return prompts


def _read(source: Source, config: DataConfig, require_answer: bool) -> Iterator[Prompt]:
    if source.generated:  # the keys describe the user's files, which may be mixed with a task
        config = config.model_copy(update={"prompt_key": None, "answer_key": None})
    reader = RowReader(config, source.name, require_answer)
    first = None
    for number, row in source.rows:
        first = first or (number, row)
        try:
            yield reader.read(row)
        except (ValueError, RecursionError) as error:
            raise BadRow(number, str(error)) from None
    if first and config.answer_key and not reader.answer.found:
        raise BadRow(first[0], reader.answer.missing(first[1]))


class PackedPrompts(Sequence[Prompt]):
    """Prompts held as bytes: far smaller than the objects, and no work for the garbage collector.

    Each access builds a new prompt, so code that edits its messages does not change the next epoch.
    """

    def __init__(self) -> None:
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
            return [Prompt(*pickle.loads(row)) for row in self._rows[index]]
        return Prompt(*pickle.loads(self._rows[index]))
