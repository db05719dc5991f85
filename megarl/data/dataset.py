"""Reads sources of prompts into one data set. A source is an entry of `data.train` or `data.validation`."""

import bisect
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

from megarl.chat.images import ImageStore
from megarl.config.schema.data import DataConfig
from megarl.data.columns import RowReader, SFTRowReader
from megarl.data.formats.opening import RowSource, open_shards
from megarl.data.formats.rows import TOO_DEEP, BadRow, Location
from megarl.data.image_storing import with_stored_images
from megarl.data.prompt import Prompt
from megarl.data.row_checks import RowChecker, RowConsumers
from megarl.errors import InputError
from megarl.utils.files import name_file_on_error

_BYTES_IN_MEMORY = 2**27


@dataclass(frozen=True)
class SourceSummary:
    """Which columns were taken from one source or shard, and where its prompts end in the data set."""

    source: str
    prompt_column: str
    answer_column: str | None
    end: int  # the index after its last prompt


def load_prompts(
    sources: Sequence[str],
    config: DataConfig,
    *,
    key: str = "data.train",
    require_answer: bool = False,
    supervised: bool = False,
    consumers: RowConsumers | None = None,
    images: ImageStore | None = None,
) -> "PromptDataset":
    """Returns the prompts of all sources, in order. `key` is the config key that errors name.

    If `supervised` (for SFT), each prompt's messages end with the assistant's answer. Without a store for
    the `images`, they are only checked.
    """
    images = images or ImageStore(None, config.max_image_pixels)
    if not sources:
        raise InputError(f"{key}: no prompts are given; name a file, or a task such as arithmetic:train")
    # Every name is checked before the first file is read, which may take a while.
    opened = [(spec, open_shards(spec, config, key)) for spec in sources]
    prompts = PromptDataset()
    for spec, shards in opened:
        before = len(prompts)
        for file, source in shards.items():
            source_config = config
            if source.generated:
                # The column keys describe the user's files, which may be mixed with this task.
                source_config = config.updated({"prompt_key": None, "answer_key": None})
            if supervised:
                reader: RowReader = SFTRowReader(source_config, source.name)
            else:
                reader = RowReader(source_config, source.name, require_answer)
            checker = RowChecker(file, source_config, consumers or RowConsumers(), supervised=supervised)
            rows = with_stored_images(_read_rows(source, reader, checker), images, source.folder)
            _read_file(prompts, file, rows, reader)
            checker.report()
        if len(prompts) == before:
            raise InputError(f"{key}: {spec} holds no prompts")
        _check_same_columns(spec, [summary for summary in prompts.sources_read if summary.end > before])
    return prompts


def _read_file(
    prompts: "PromptDataset", file: str, rows: Iterator[tuple[Location, Prompt]], reader: RowReader
) -> None:
    before = len(prompts)
    try:
        for location, prompt in rows:
            prompts.append(prompt, location)
    except BadRow as error:
        where = f"{file}, {error.location}" if error.location else file
        raise InputError(f"{where}: {error}") from None
    if len(prompts) > before:  # one of several shards may be empty
        summary = SourceSummary(file, str(reader.prompt.found), reader.answer.found, len(prompts))
        prompts.sources_read.append(summary)


def _check_same_columns(spec: str, shards: Sequence[SourceSummary]) -> None:
    first = shards[0]
    for shard in shards:
        if (shard.prompt_column, shard.answer_column) != (first.prompt_column, first.answer_column):
            raise InputError(
                f"{shard.source}: has its prompts and answers in other columns than {first.source}, though "
                f"both are shards of {spec}; list unlike files one by one"
            )


def _read_rows(
    source: RowSource, reader: RowReader, checker: RowChecker
) -> Iterator[tuple[Location, Prompt]]:
    first = None
    for location, row in source.rows:
        first = first or (location, row)
        try:
            prompt = reader.read(row)
        except ValueError as error:
            raise BadRow(location, str(error)) from None
        except RecursionError:
            raise BadRow(location, TOO_DEEP) from None
        if not source.generated:
            checker.check(location, prompt, reader.raw_answer)
        yield location, prompt
    if first and reader.answer.key and not reader.answer.found:  # no row has `data.answer_key`
        location, row = first
        raise BadRow(location, reader.answer.describe_missing(row))


class PromptDataset(Sequence[Prompt]):
    """Holds prompts pickled, which takes far less memory. A large data set spills to a temporary file.

    Each access builds a new prompt, so code that edits its messages does not change the next epoch.
    """

    def __init__(self) -> None:
        self.sources_read: list[SourceSummary] = []
        self.task = ""  # set by the caller; every prompt gets it as its `task`
        self._rows = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._rows.close)
        self._offsets = array("q", [0])

    def append(self, prompt: Prompt, location: Location) -> None:
        fields = (
            prompt.messages,
            prompt.ground_truth,
            prompt.data_source,
            prompt.extra_info,
            prompt.loss_multiplier,
        )
        self._rows.seek(self._offsets[-1])
        with name_file_on_error(Path(tempfile.gettempdir())):
            self._rows.write(pickle.dumps((*fields, str(location))))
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
        *fields, location = pickle.loads(row)
        summary = self.sources_read[bisect.bisect_right(self.sources_read, place, key=lambda each: each.end)]
        return replace(Prompt(*fields), index=place, task=self.task, origin=f"{summary.source}, {location}")
