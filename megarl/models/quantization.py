"""The formats in which files may hold quantised weights. Those are widened as they are read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from megarl.models.table import Reader, Shape

_EXPONENT_BIAS = 127  # of a scale that is stored as a power of two, in one byte


class Quantization(ABC):
    method: ClassVar[str]

    @abstractmethod
    def pieces(self, name: str, shape: Shape, stored: Container[str]) -> dict[str, Shape]:
        """The stored tensors that stand for this one; none if it is not quantised."""

    @abstractmethod
    def read(self, name: str, block: tuple[slice, ...], read: Reader) -> Tensor:
        """A block of a quantised tensor, in float32."""


@dataclass(frozen=True)
class BlockFp8(Quantization):
    """A matrix in FP8, with a scale for each tile."""

    method = "fp8"
    tile: tuple[int, int]

    def pieces(self, name: str, shape: Shape, stored: Container[str]) -> dict[str, Shape]:
        if f"{name}_scale_inv" not in stored or len(shape) < 2:
            return {}
        tiles = (math.ceil(size / side) for size, side in zip(shape[-2:], self.tile, strict=True))
        return {name: shape, f"{name}_scale_inv": (*shape[:-2], *tiles)}

    def read(self, name: str, block: tuple[slice, ...], read: Reader) -> Tensor:
        *experts, rows, columns = block
        row_tiles = torch.arange(rows.start, rows.stop) // self.tile[0]
        column_tiles = torch.arange(columns.start, columns.stop) // self.tile[1]
        scales = read(f"{name}_scale_inv", (*experts, slice(None), slice(None)))
        scales = (
            torch.exp2(scales.float() - _EXPONENT_BIAS) if scales.dtype == torch.uint8 else scales.float()
        )
        return read(name, block).float() * scales[..., row_tiles[:, None], column_tiles]


@dataclass(frozen=True)
class Mxfp4(Quantization):
    """Matrices `[experts, inputs, outputs]`, stored by output: 4 bits a number, and an exponent for 32."""

    method = "mxfp4"
    _GROUP = 32
    _MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign

    def pieces(self, name: str, shape: Shape, stored: Container[str]) -> dict[str, Shape]:
        if f"{name}_blocks" not in stored or len(shape) != 3:
            return {}
        experts, inputs, outputs = shape
        groups = (experts, outputs, inputs // self._GROUP)
        return {f"{name}_blocks": (*groups, self._GROUP // 2), f"{name}_scales": groups}

    def read(self, name: str, block: tuple[slice, ...], read: Reader) -> Tensor:
        experts, inputs, outputs = block
        groups = slice(inputs.start // self._GROUP, math.ceil(inputs.stop / self._GROUP))
        pairs = read(f"{name}_blocks", (experts, outputs, groups)).int()
        exponents = read(f"{name}_scales", (experts, outputs, groups)).int() - _EXPONENT_BIAS
        numbers = torch.tensor([*self._MAGNITUDES, *(-magnitude for magnitude in self._MAGNITUDES)])
        codes = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(-2)
        values = torch.ldexp(numbers[codes], exponents[..., None]).flatten(-2)
        first = inputs.start % self._GROUP
        return values[..., first : first + inputs.stop - inputs.start].mT


def read_quantization(stated: dict[str, Any]) -> Quantization | None:
    if not (settings := stated.get("quantization_config")):
        return None
    method = settings.get("quant_method")
    if method == BlockFp8.method and (tile := settings.get("weight_block_size")):
        rows, columns = tile
        return BlockFp8((rows, columns))
    if method == Mxfp4.method:
        return Mxfp4()
    raise ValueError(
        f"a quantization_config with quant_method = {method!r} is not supported; "
        "fp8 with a weight_block_size is, and mxfp4"
    )
