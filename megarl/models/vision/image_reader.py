"""Turns image files into a tower's inputs, with the model's own processor."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from megarl.chat.images import image_size, open_image
from megarl.chat.processor import load_processor, process_image
from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError
from megarl.models.vision.vision import ImageInputs, ImageLayout, Vision

_REMEMBERED_SIZES = 2**16


class ImageReader:
    def __init__(self, vision: Vision, folder: Path, settings: ModelConfig) -> None:
        self._vision, self._folder, self._settings = vision, folder, settings
        self._layout_of_size = functools.lru_cache(_REMEMBERED_SIZES)(self._layout_of_blank_image)

    def layout(self, path: str) -> ImageLayout:
        """Decodes no stored image: every rank needs an image's layout, but few need its pixels."""
        return self._layout_of_size(_from_file(image_size, path))

    def read(self, path: str) -> ImageInputs:
        return process_image(self._processor, _from_file(open_image, path))

    @functools.cached_property
    def _processor(self) -> Any:
        return load_processor(self._folder, self._settings.processor)

    def _layout_of_blank_image(self, size: tuple[int, int]) -> ImageLayout:
        return self._vision.layout(process_image(self._processor, Image.new("RGB", size)))


def _from_file[T](read: Callable[[str], T], path: str) -> T:
    try:
        return read(path)
    except OSError as error:
        raise InputError(f"the image {path} cannot be read: {error.strerror or error}") from None
