"""The quantised formats that a model's files may have. Weights are dequantised as they are read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import embedding

from megarl.models.table import Index, Reader, Shape, shifted, span

_EXPONENT_BIAS = 127  # of an E8M0 scale, which is a power of two in one byte


class Quantization(ABC):
    method: ClassVar[str]

    @abstractmethod
    def pieces(self, name: str, shape: Shape, stored: Container[str]) -> dict[str, Shape]:
        """Returns the shapes of a tensor's stored values and scales; nothing if it is not quantised."""

    @abstractmethod
    def read(self, name: str, block: tuple[Index, ...], read: Reader) -> Tensor:
        """Dequantises a block of a tensor to float32, on the device of the tensors that `read` returns."""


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

    def read(self, name: str, block: tuple[Index, ...], read: Reader) -> Tensor:
        *experts, rows, columns = block
        numbers = read(name, block)
        row_tiles, column_tiles = _tiles(rows, self.tile[0]), _tiles(columns, self.tile[1])
        scales = read(f"{name}_scale_inv", (*experts, span(row_tiles), span(column_tiles)))
        scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
        for axis, tiles in ((-1, column_tiles), (-2, row_tiles)):
            scales = scales.index_select(axis, (tiles - tiles[0]).to(scales.device))
        return numbers.float().mul_(scales)


@dataclass(frozen=True)
class Mxfp4(Quantization):
    """Matrices `[experts, inputs, outputs]`, stored transposed: 4 bits a value, a scale for every 32."""

    method = "mxfp4"
    _GROUP = 32
    _MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign

    def pieces(self, name: str, shape: Shape, stored: Container[str]) -> dict[str, Shape]:
        if f"{name}_blocks" not in stored or len(shape) != 3:
            return {}
        experts, inputs, outputs = shape
        groups = (experts, outputs, inputs // self._GROUP)
        return {f"{name}_blocks": (*groups, self._GROUP // 2), f"{name}_scales": groups}

    def read(self, name: str, block: tuple[Index, ...], read: Reader) -> Tensor:
        experts, inputs, outputs = block
        groups = span(_tiles(inputs, self._GROUP))
        packed = read(f"{name}_blocks", (experts, outputs, groups))
        scales = _powers_of_two(read(f"{name}_scales", (experts, outputs, groups)))
        pairs = embedding(packed.int(), self._pairs_by_byte().to(packed.device))
        values = pairs.flatten(-2).mul_(scales[..., None]).flatten(-2)
        return values[..., shifted(inputs, groups.start * self._GROUP)].mT

    def _pairs_by_byte(self) -> Tensor:
        """Returns the two values that each byte encodes. The low four bits come first."""
        numbers = torch.tensor([*self._MAGNITUDES, *(-magnitude for magnitude in self._MAGNITUDES)])
        return torch.cartesian_prod(numbers, numbers).flip(1)


def _tiles(index: Index, side: int) -> Tensor:
    """Returns the number of the tile that each position lies in."""
    return (torch.arange(index.start, index.stop) if isinstance(index, slice) else index) // side


def _powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _EXPONENT_BIAS)


def read_quantization(config_json: dict[str, Any]) -> Quantization | None:
    if not (settings := config_json.get("quantization_config")):
        return None
    method = settings.get("quant_method")
    if method == BlockFp8.method and (tile := settings.get("weight_block_size")):
        rows, columns = tile
        return BlockFp8((rows, columns))
    if method == Mxfp4.method:
        return Mxfp4()
    raise ValueError(
        f"a quantization_config with quant_method = {method!r} is not supported; "
        "only mxfp4, and fp8 with a weight_block_size, are"
    )
