"""The tokens that stand for an image.

A chat template writes one *placeholder* for an image, such as `<|image_pad|>`. The model's processor expands
it to one for each of the image's features, and SmolVLM's adds tags for its tiles. All those are its *span*.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megarl.chat.images import image_size
from megarl.chat.processor import load_processor
from megarl.errors import InputError

# Unicode reserves this for a program's own use. It replaces the placeholder's first character in a mark.
_NONCHARACTER = "\ufdd0"
_CACHED_SPANS = 256


class ImageSpan(NamedTuple):
    """A stored image, and where its tokens are in a row or a request."""

    path: str
    start: int
    stop: int

    def shifted(self, tokens: int) -> "ImageSpan":
        return ImageSpan(self.path, self.start + tokens, self.stop + tokens)


@dataclass(frozen=True)
class ImageSupport:
    """What a tokenizer must know of a model that takes images."""

    token_id: int  # of the placeholder
    processor_settings: Mapping[str, Any] | None


class Placeholders:
    """Tells the template's placeholders from text that only spells one, and expands the former.

    In rendered text, `mark` stands for an image. The placeholder's own spelling is plain text there.
    """

    def __init__(self, folder: Path, tokenizer: Any, support: ImageSupport) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._support = support
        self.token: str = tokenizer.convert_ids_to_tokens(support.token_id)
        if not self.token:
            raise InputError(f"model.path: the tokenizer in {folder} lacks the model's image_token_id")
        self.mark = _NONCHARACTER + self.token[1:]  # as long as the token, so that offsets stay right
        self._either = re.compile(f"{re.escape(self.token)}|{re.escape(self.mark)}")
        self._encode = functools.lru_cache(_CACHED_SPANS)(self._encode_uncached)

    def swapped(self, value: Any) -> Any:
        """Exchanges placeholders and marks in all of the value's strings.

        Done to a template's input and again to its output, it marks just what the template itself wrote.
        """
        if isinstance(value, dict):
            return {self.swapped(key): self.swapped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.swapped(item) for item in value]
        if not isinstance(value, str):
            return value
        return self._either.sub(lambda match: self.mark if match[0] == self.token else self.token, value)

    def unmarked(self, text: str) -> str:
        return text.replace(self.mark, self.token)

    def expansions(self, text: str, ids: list[int], images: Sequence[str]) -> dict[int, list[int]]:
        """Returns what replaces each placeholder in `ids`, by its index. They encode `unmarked(text)`."""
        indices = [index for index, token in enumerate(ids) if token == self._support.token_id]
        found = self._either.findall(text)
        if len(indices) != len(found) or (images and found.count(self.mark) != len(images)):
            raise InputError(f"the text does not have one {self.token} for each of its {len(images)} images")
        paths = iter(images)
        as_plain_text = self._encode(self.token[0]) + self._encode(self.token[1:])
        return {
            index: self.span_ids(next(paths)) if images and spelling == self.mark else as_plain_text
            for index, spelling in zip(indices, found, strict=True)
        }

    def find_spans(self, ids: list[int], images: Sequence[str]) -> Iterator[ImageSpan]:
        """`ids` were expanded here, so they have no placeholders but those of these images."""
        stop = 0
        for path in images:
            span = self.span_ids(path)
            start = ids.index(self._support.token_id, stop) - span.index(self._support.token_id)
            stop = start + len(span)
            yield ImageSpan(path, start, stop)

    def span_ids(self, path: str) -> list[int]:
        """Asks the processor for an image's tokens. They depend only on its size, so no pixel is read."""
        import numpy as np

        width, height = image_size(path)
        try:
            patches = self._processor.image_processor.get_number_of_image_patches(height, width, {})
        except ValueError as error:
            raise InputError(
                f"the model cannot take an image of {width} x {height} pixels: {error}"
            ) from None
        if isinstance(patches, tuple):  # SmolVLM's tiles
            _, rows, columns = patches
            inputs: dict[str, Any] = {"rows": [[rows]], "cols": [[columns]]}
        else:
            inputs = {"image_grid_thw": np.array([[1, 1, patches]])}
        return self._encode(self._processor.replace_image_token(inputs, 0))

    @functools.cached_property
    def _processor(self) -> Any:
        """It takes seconds to import, which a run without images need not spend."""
        return load_processor(self._folder, self._support.processor_settings)

    def _encode_uncached(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
