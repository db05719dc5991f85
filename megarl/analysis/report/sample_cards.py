"""Turns a sample into what its card on the page shows: its whole text, and why it got its reward.

The text is a list of *parts*, each with a role: "prompt", "model", or "observation" for the tokens that
`response_mask` says the model did not sample. The role is "unmarked" if these two cannot be told apart.
A part has a thumbnail of each of its images.
"""

import bisect
import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, takewhile
from pathlib import Path
from typing import Any

from megarl.analysis.samples import SampleSummary, open_stored_file
from megarl.batch import Batch
from megarl.chat.images import as_data_url

_MAX_ANSWER_CHARACTERS = 4000  # an answer may hold megabytes of test cases
_THUMBNAIL_PIXELS = 160  # of the longer side
_IMAGE_COLUMNS = ("images", "image_spans")
_TOKEN_COLUMNS = ("prompt_ids", "response_ids", "response_mask")
_TEXT_COLUMNS = ("prompt_text", "response_text", "messages", "ground_truth", "info", "error")
_SUMMARY_FIELDS = ("step", "group", "length", "sampled_tokens", "turns", "difficulty", "reward", "advantage")

type Card = dict[str, Any]
type Row = dict[str, Any]  # a row's values, by the names of the rollout file's columns
type ReadRow = Callable[[int], Row]


def stored_rows(file: Path) -> ReadRow:
    with open_stored_file(file) as parquet:
        wanted = (*_TOKEN_COLUMNS, *_TEXT_COLUMNS, *_IMAGE_COLUMNS, "components")
        table = parquet.read([name for name in wanted if name in parquet.schema_arrow.names])

    def read_row(index: int) -> Row:
        row = table.slice(index, 1).to_pylist()[0]
        return row | {"images": [file.parent / path for path in row.get("images") or ()]}

    return read_row


def batch_rows(batch: Batch) -> ReadRow:
    def read_row(index: int) -> Row:
        one = batch.select([index])
        row = {name: getattr(one, name).tolist()[0] for name in _TOKEN_COLUMNS}
        row |= {name: getattr(one, name)[0] for name in (*_TEXT_COLUMNS, *_IMAGE_COLUMNS)}
        if row["ground_truth"].startswith('"'):  # a batch holds it as JSON
            row["ground_truth"] = json.loads(row["ground_truth"])
        return row | {"components": {name: column.item() for name, column in one.components.items()}}

    return read_row


class CardMaker:
    """Makes the cards of one run. `tokenizer_file` is needed only to mark observations."""

    def __init__(self, tokenizer_file: Path | None) -> None:
        self._tokenizer_file = tokenizer_file
        self._thumbnail = lru_cache(256)(_thumbnail)  # a group's samples share their images

    def card(self, sample: SampleSummary, read_row: ReadRow, first_row_of_group: int) -> Card:
        rows = [read_row(index) for index in sample.rows]
        first = rows[0]
        # A long answer is stored only on the first row of its group.
        answer = first.get("ground_truth") or read_row(first_row_of_group).get("ground_truth") or ""
        if len(answer) > _MAX_ANSWER_CHARACTERS:
            answer = f"{answer[:_MAX_ANSWER_CHARACTERS]} [... {len(answer):,} characters in all]"
        components = {name: _number(value) for name, value in (first.get("components") or {}).items()}
        return {name: _number(getattr(sample, name)) for name in _SUMMARY_FIELDS} | {
            "rows": len(rows),
            "ground_truth": answer,
            "components": {name: value for name, value in components.items() if value is not None},
            "info": _info_entries(first.get("info") or ""),
            "error": next((row["error"] for row in rows if row.get("error")), ""),
            "parts": list(self._parts(rows)),
        }

    def _parts(self, rows: list[Row]) -> Iterator[dict[str, Any]]:
        previous: list[str] = []
        for row in rows:
            # Each row of an episode may repeat the conversation so far, which the page holds only once.
            lines = (row.get("prompt_text") or _as_ids(row["prompt_ids"])).split("\n")
            pairs = zip(previous, lines[:-1], strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            previous = lines
            parts: list[dict[str, Any]] = [
                {"role": "prompt", "shared_lines": shared, "text": "\n".join(lines[shared:])}
            ]
            parts += [{"role": role, "text": text} for role, text in self._response_parts(row)]
            for path, index in zip(row["images"], _parts_of_images(row, len(parts)), strict=True):
                parts[index].setdefault("images", []).append(self._thumbnail(path))
            yield from parts

    def _response_parts(self, row: Row) -> list[tuple[str, str]]:
        text = row.get("response_text")
        if all(row["response_mask"]):
            return [("model", text or _as_ids(row["response_ids"]))]
        tokens = zip(row["response_mask"], row["response_ids"], strict=True)
        spans = [
            ("model" if is_sampled else "observation", [token for _, token in span])
            for is_sampled, span in groupby(tokens, key=lambda pair: pair[0])
        ]
        if not text:
            return [(role, _as_ids(ids)) for role, ids in spans]
        # The tokenizer counts only if it spells the stored text: the model's folder may have changed since.
        if self._decode and self._decode(row["response_ids"]) == text:
            return [(role, self._decode(ids)) for role, ids in spans]
        turns = sum(role == "model" for role, _ in spans)
        return _last_turns(json.loads(row.get("messages") or "[]"), turns) or [("unmarked", text)]

    @cached_property
    def _decode(self) -> Callable[[list[int]], str] | None:
        import tokenizers

        with suppress(Exception):  # its errors have no class of their own, and the messages can stand in
            if self._tokenizer_file:
                return tokenizers.Tokenizer.from_file(str(self._tokenizer_file)).decode
        return None


def _parts_of_images(row: Row, parts: int) -> list[int]:
    """Returns the index of each image's part. If that is not known, it is the prompt's."""
    lengths = [len(row["prompt_ids"]), *(len(list(run)) for _, run in groupby(row["response_mask"]))]
    if len(lengths) != parts or not row.get("image_spans"):
        return [0] * len(row["images"])
    ends = list(accumulate(lengths))
    return [bisect.bisect_right(ends, start) for start, _ in row["image_spans"]]


def _thumbnail(path: Path | str) -> str | None:
    with suppress(Exception):  # it may be gone or broken, and Pillow's errors share no class
        return as_data_url(path, _THUMBNAIL_PIXELS)
    return None


def _last_turns(messages: list[Any], turns: int) -> list[tuple[str, str]]:
    """Returns the model's last `turns` messages and those between them. Earlier ones are in the prompt."""
    if not all(isinstance(message, dict) for message in messages):
        return []
    own = [index for index, message in enumerate(messages) if message.get("role") == "assistant"]
    if not 0 < turns <= len(own):
        return []
    parts = []
    for index in range(own[-turns], len(messages)):
        values = (messages[index].get(key) for key in ("reasoning_content", "content", "tool_calls"))
        parts.append(
            ("model" if index in own else "observation", "\n".join(map(_as_text, filter(None, values))))
        )
    return parts


def _info_entries(info: str) -> dict[str, str]:
    with suppress(ValueError, AttributeError):  # a file from elsewhere may hold any text there
        return {name: _as_text(value) for name, value in json.loads(info or "{}").items()}
    return {"info": info}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_ids(ids: list[int]) -> str:
    return " ".join(map(str, ids))


def _number(value: Any) -> Any:
    """Rounds a float for JSON, which has no NaN."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
