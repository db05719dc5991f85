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

    def unpacked(self, stored_name: str, stored_shape: Shape) -> tuple[str, Shape]:
        """Returns the name and the shape that a stored tensor's values have once they are dequantised."""
        return stored_name, stored_shape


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


@dataclass(frozen=True)
class PackedInt4(Quantization):
    """A matrix of 4-bit integers, eight to an int32, with a scale for each `group` values of a row."""

    method = "compressed-tensors"
    _BITS = 4
    _PER_WORD = 8
    _ZERO = 8  # the four bits that stand for 0
    group: int

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "PackedInt4":
        """Refuses the many other formats that compressed-tensors writes."""
        schemes = list((settings.get("config_groups") or {}).values())
        weights = (schemes[0].get("weights") if len(schemes) == 1 else None) or {}
        needed = {"num_bits": cls._BITS, "type": "int", "strategy": "group", "symmetric": True}
        if (
            settings.get("format") != "pack-quantized"
            or any(weights.get(name) != value for name, value in needed.items())
            or weights["group_size"] % cls._PER_WORD
            or weights.get("actorder") in ("group", "dynamic")  # a group's columns are not neighbours
            or settings.get("transform_config")  # the weights are rotated
        ):
            raise ValueError(
                "this compressed-tensors format is not supported; only pack-quantized, symmetric INT4 "
                "weights in groups of one size are, without a transform_config or reordered groups"
            )
        return cls(weights["group_size"])

    def pieces(self, name: str, shape: Shape, stored: Container[str]) -> dict[str, Shape]:
        if f"{name}_packed" not in stored or len(shape) != 2:
            return {}
        rows, columns = shape
        return {
            f"{name}_packed": (rows, columns // self._PER_WORD),
            f"{name}_scale": (rows, columns // self.group),
            f"{name}_shape": (2,),
        }

    def read(self, name: str, block: tuple[Index, ...], read: Reader) -> Tensor:
        rows, columns = block
        groups = span(_tiles(columns, self.group))
        first, stop = groups.start * self.group, groups.stop * self.group
        words = read(f"{name}_packed", (rows, slice(first // self._PER_WORD, stop // self._PER_WORD)))
        shifts = self._BITS * torch.arange(self._PER_WORD, dtype=words.dtype, device=words.device)
        numbers = ((words[..., None] >> shifts) & 0xF).float().sub_(self._ZERO)
        scales = read(f"{name}_scale", (rows, groups))
        values = numbers.view(*scales.shape, self.group).mul_(scales[..., None]).flatten(1)
        return values[:, shifted(columns, first)]

    def unpacked(self, stored_name: str, stored_shape: Shape) -> tuple[str, Shape]:
        if not stored_name.endswith("_packed"):
            return stored_name, stored_shape
        rows, words = stored_shape
        return stored_name.removesuffix("_packed"), (rows, words * self._PER_WORD)


def _tiles(index: Index, side: int) -> Tensor:
    """Returns the number of the tile that each position lies in."""
    return (torch.arange(index.start, index.stop) if isinstance(index, slice) else index) // side


def _powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _EXPONENT_BIAS)


def read_quantization(config_json: dict[str, Any]) -> Quantization | None:
    text = config_json.get("text_config") or {}
    if not (settings := config_json.get("quantization_config") or text.get("quantization_config")):
        return None
    method = settings.get("quant_method")
    if method == BlockFp8.method and (tile := settings.get("weight_block_size")):
        rows, columns = tile
        return BlockFp8((rows, columns))
    if method == Mxfp4.method:
        return Mxfp4()
    if method == PackedInt4.method:
        return PackedInt4.of(settings)
    raise ValueError(
        f"a quantization_config with quant_method = {method!r} is not supported; "
        "only mxfp4, fp8 with a weight_block_size, and compressed-tensors in INT4 are"
    )
