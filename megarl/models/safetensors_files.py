"""Reads tensors, or blocks of them, from a model's safetensors files."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megarl.errors import InputError
from megarl.models.model_folder import INDEX, WEIGHTS, fetch
from megarl.models.quantization import Quantization
from megarl.models.table import Index, Shape, span

_PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
_OPEN_FILES = 4  # few, as the pages that were read stay in this process's memory while a file is open


class SafetensorsReader:
    """Opens files only on demand, so a folder needs only those whose tensors are read."""

    def __init__(self, folder: Path, quantization: Quantization | None) -> None:
        self.folder = folder
        self._quantization = quantization
        self._open = functools.lru_cache(_OPEN_FILES)(_open)
        self.files = _read_index(folder) if (folder / INDEX).exists() else _read_headers(folder)

    def shape(self, name: str) -> Shape:
        return tuple(self._slice(name).get_shape())

    def dtype(self, name: str) -> str:
        """Returns safetensors' name for the dtype, such as "BF16"."""
        return self._slice(name).get_dtype()

    def pieces(self, name: str, shape: Shape) -> dict[str, Shape]:
        """Returns the stored tensors behind this one: itself, or its quantised values and their scales."""
        return self._quantised_pieces(name, shape) or {name: shape}

    def shapes_under(self, prefixes: tuple[str, ...]) -> dict[str, Shape]:
        """Returns the tensors whose names have these prefixes, as they are once dequantised."""
        shapes = {name: self.shape(name) for name in self.files if name.startswith(prefixes)}
        if self._quantization:
            shapes = dict(self._quantization.unpacked(name, shape) for name, shape in shapes.items())
        scales = {
            piece for name, shape in shapes.items() for piece in self.pieces(name, shape) if piece != name
        }
        return {name: shape for name, shape in shapes.items() if name not in scales}

    def is_quantised(self, name: str, shape: Shape) -> bool:
        return bool(self._quantised_pieces(name, shape))

    def check(self, name: str, shape: Shape) -> None:
        """Refuses a tensor that has another shape, or that is quantised without its scales."""
        for piece, expected in self.pieces(name, shape).items():
            if (found := self.shape(piece)) != expected:
                raise InputError(
                    f"model.path: {piece} has the shape {list(found)} in {self.files[piece]}, "
                    f"but config.json implies {list(expected)}"
                )
        if not self.is_quantised(name, shape) and (dtype := self.dtype(name)) not in _PLAIN_DTYPES:
            raise InputError(
                f"model.path: {name} in {self.files[name]} is stored as {dtype}, "
                "but its scales or the quantization_config in config.json are missing"
            )

    def whole(self, name: str) -> Tensor:
        """Returns a tensor exactly as it is stored, without dequantising it."""
        return self._open(self.files[name]).get_tensor(name)

    def read(
        self,
        name: str,
        shape: Shape,
        block: tuple[Index, ...] | None = None,
        device: torch.device | None = None,
    ) -> Tensor:
        """Returns a block of the tensor, or all of it.

        A quantised tensor is first moved to `device`, while it is still small, and dequantised to float32
        there.
        """
        self.check(name, shape)
        block = block or tuple(slice(0, size) for size in shape)
        if self._quantization and self.is_quantised(name, shape):
            return self._quantization.read(name, block, lambda *piece: self._read(*piece).to(device))
        return self._read(name, block)

    def _quantised_pieces(self, name: str, shape: Shape) -> dict[str, Shape]:
        return self._quantization.pieces(name, shape, self.files) if self._quantization else {}

    def _read(self, name: str, block: tuple[Index, ...]) -> Tensor:
        values = self._slice(name)[tuple(map(span, block))]  # safetensors takes only ranges
        for axis, index in enumerate(block):
            if isinstance(index, Tensor):
                values = values.index_select(axis, index - index[0])
        return values

    def _slice(self, name: str) -> Any:
        if (path := self.files.get(name)) is None:
            raise InputError(f"model.path: {self.folder} lacks the tensor {name}")
        try:
            return self._open(path).get_slice(name)
        except SafetensorError:
            raise InputError(
                f"model.path: {path} lacks the tensor {name}, though {INDEX} lists it there"
            ) from None


def fetch_tensors(
    path: str, prefixes: tuple[str, ...], quantization: Quantization | None
) -> SafetensorsReader:
    """Opens a model's files. From the hub, it downloads only those with tensors under these prefixes."""
    folder = fetch(path, [INDEX])
    wanted = {WEIGHTS}
    if (folder / INDEX).exists():
        wanted = {file.name for name, file in _read_index(folder).items() if name.startswith(prefixes)}
    return SafetensorsReader(fetch(path, [INDEX, *sorted(wanted)]), quantization)


def _read_index(folder: Path) -> dict[str, Path]:
    path = folder / INDEX
    try:
        names = json.loads(path.read_bytes())["weight_map"]
        paths = {file: folder / file for file in set(names.values())}
        return {name: paths[file] for name, file in names.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"model.path: {path} is damaged: {type(error).__name__}: {error}") from None


def _read_headers(folder: Path) -> dict[str, Path]:
    single = folder / "model.safetensors"
    paths = [single] if single.exists() else sorted(folder.glob(WEIGHTS))
    if not paths:
        raise InputError(f"model.path: {folder} has no {WEIGHTS}")
    files: dict[str, Path] = {}
    for path in paths:
        names = _open(path).keys()
        if duplicates := files.keys() & names:
            name = min(duplicates)
            raise InputError(
                f"model.path: {files[name]} and {path.name} both have {name}, and there is no {INDEX}"
            )
        files |= dict.fromkeys(names, path)
    return files


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise InputError(f"model.path: {path} is damaged: {error}") from None
    except OSError as error:
        raise InputError(f"model.path: {path} cannot be read: {error}") from None
