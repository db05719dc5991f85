"""The base class of vision towers.

A *tower* turns an image into *features*: one vector for each of the image's placeholder tokens, which takes
the place of that token's embedding.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from megarl.models.table import Shape, Weight, renamed

# The Megatron keys of a tower that trains begin with this, where its HF names begin with `HF_PREFIX`.
TOWER = "embedding.tower."
HF_PREFIX = "model."

type ImageInputs = Mapping[str, Tensor]  # what the processor makes of one image


class ImageLayout(NamedTuple):
    tokens: int  # the number of placeholders
    # Their rows and columns, if the model gives them positions on three axes (M-RoPE).
    grid: tuple[int, int] | None = None


class TowerSizes(NamedTuple):
    """What the memory plan needs to know of a tower."""

    layers: int
    hidden: int
    width: int  # the MLP's intermediate size
    patches_per_token: int


@dataclass(frozen=True, eq=False)
class Vision(ABC):
    config: Any  # transformers' config of the whole model
    trained: bool = False

    module_names: ClassVar[tuple[str, ...]]  # the attributes of transformers' model that make up the tower

    @property
    def image_token(self) -> int:
        """The id of the placeholder."""
        return self.config.image_token_id

    @property
    def prefixes(self) -> tuple[str, ...]:
        """The HF prefixes of the tower's tensors."""
        return tuple(f"{HF_PREFIX}{name}." for name in self.module_names)

    @property
    def deepstack(self) -> int:
        """How many of the language model's first layers have further features added to their output."""
        return 0

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each of the tower's HF tensors, by name."""
        return {HF_PREFIX + name: shape for name, shape in self.tensors()}

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weights(self) -> Iterator[Weight]:
        return (renamed(TOWER + name, HF_PREFIX + name, *shape) for name, shape in self.tensors())

    def engine_shards(self, tp: int) -> int:
        """Returns among how many of its `tp` ranks an engine divides the tower."""
        return 1

    @property
    @abstractmethod
    def sizes(self) -> TowerSizes: ...

    @abstractmethod
    def tensors(self) -> Iterator[tuple[str, Shape]]:
        """Yields each tensor's name after `HF_PREFIX`, and its shape."""

    @abstractmethod
    def build(self, dtype: torch.dtype) -> Sequence[torch.nn.Module]:
        """Returns transformers' modules, in the order of `module_names`."""

    @abstractmethod
    def layout(self, inputs: ImageInputs) -> ImageLayout: ...

    @abstractmethod
    def smallest_image(self) -> ImageInputs:
        """Returns the inputs of a blank image of one token."""

    @abstractmethod
    def encode(
        self, tower: Any, images: Sequence[ImageInputs], to_device: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns the features of all the images, one after another: `[tokens, 1 + deepstack, hidden]`."""


def with_bias(module: str, *shape: int) -> Iterator[tuple[str, Shape]]:
    """Yields the weight and the bias of a linear layer, a convolution or a LayerNorm."""
    yield f"{module}.weight", shape
    yield f"{module}.bias", shape[:1]
