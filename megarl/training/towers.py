"""Reads a rank's images, builds transformers' vision tower, and runs it where it is frozen."""

import functools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from megarl.batch import Batch
from megarl.chat.images import image_size, open_image
from megarl.chat.processor import load_processor, process_image
from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.file_checks import check_finite
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.vision.vision import HF_PREFIX, ImageInputs, ImageLayout, Vision
from megarl.training.device import device, to_device
from megarl.training.image_tokens import ImageTokens

FEATURE_CACHE_BYTES = 2**30
_REMEMBERED_SIZES = 2**16


class ImageReader:
    """Turns image files into a tower's inputs, with the model's own processor."""

    def __init__(self, vision: Vision, folder: Path, settings: ModelConfig) -> None:
        self._vision, self._folder, self._settings = vision, folder, settings
        self._layout = functools.lru_cache(_REMEMBERED_SIZES)(self._layout_of_size)

    def find_tokens(self, batch: Batch) -> ImageTokens:
        layouts = {path: self._layout(image_size(path)) for paths in batch.images for path in paths}
        return ImageTokens.of(batch, self._vision.image_token, layouts)

    def read(self, path: str) -> ImageInputs:
        try:
            image = open_image(path)
        except OSError as error:
            raise InputError(f"images: {path} cannot be read: {error.strerror or error}") from None
        return process_image(self._processor, image)

    @functools.cached_property
    def _processor(self) -> Any:
        return load_processor(self._folder, self._settings.processor)

    def _layout_of_size(self, size: tuple[int, int]) -> ImageLayout:
        """Every rank needs an image's layout, but only those that hold its tokens need its pixels."""
        return self._vision.layout(process_image(self._processor, Image.new("RGB", size)))


def build_tower(vision: Vision, dtype: torch.dtype) -> torch.nn.ModuleDict:
    """The weights are not initialised."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        return torch.nn.ModuleDict(dict(zip(vision.module_names, vision.build(dtype), strict=True)))


class FrozenTower:
    """A tower that does not train. It is no part of Megatron's model, and so of no checkpoint.

    The latest images' features stay in host memory, for a step's further micro-batches and passes.
    """

    def __init__(self, model: Architecture, reader: ImageReader, folder: Path, dtype: torch.dtype) -> None:
        assert model.vision
        self._vision, self._reader = model.vision, reader
        self.module = build_tower(model.vision, dtype).requires_grad_(False).eval().to(device())
        stored = SafetensorsReader(folder, model.quantization)
        for name, tensor in self.tensors():
            tensor.copy_(check_finite(stored.read(name, model.vision.shapes[name]), name, folder))
        self._features: OrderedDict[str, Tensor] = OrderedDict()  # by path, the least recently used first
        self._cached_bytes = 0

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights under their HF names."""
        return ((HF_PREFIX + name, weight.detach()) for name, weight in self.module.named_parameters())

    @torch.no_grad()
    def features(self, paths: Sequence[str], counts: Sequence[int]) -> Tensor:
        """Returns the features of distinct images, which take `counts` tokens each, one after another."""
        found = {path: to_device(self._features[path]) for path in paths if path in self._features}
        for path in found:
            self._features.move_to_end(path)
        if missing := {path: count for path, count in zip(paths, counts, strict=True) if path not in found}:
            encoded = self._vision.encode(
                self.module, [self._reader.read(path) for path in missing], to_device
            )
            for path, features in zip(missing, encoded.split(list(missing.values())), strict=True):
                found[path] = features
                self._remember(path, features)
        return torch.cat([found[path] for path in paths])

    def _remember(self, path: str, features: Tensor) -> None:
        # From a GPU this copies into pinned memory, which only later copies on the same stream read.
        self._features[path] = features.to("cpu", non_blocking=True, copy=True)
        self._cached_bytes += features.nbytes
        while self._cached_bytes > FEATURE_CACHE_BYTES:
            self._cached_bytes -= self._features.popitem(last=False)[1].nbytes
