"""Builds transformers' vision tower on a rank, and runs it where it is frozen."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.file_checks import check_finite
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.vision.image_reader import ImageReader
from megarl.models.vision.vision import HF_PREFIX, Vision
from megarl.training.device import device, to_device

FEATURE_CACHE_BYTES = 2**30


def build_tower(vision: Vision, dtype: torch.dtype) -> torch.nn.ModuleDict:
    """The weights are not initialised."""
    from transformers.initialization import no_init_weights

    torch.backends.cudnn.allow_tf32 = False  # or a GPU would round a float32 tower's convolution to 10 bits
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
