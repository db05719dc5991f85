"""Reads a LoRA checkpoint outside the trainer: its adapters, and the frozen model with them added."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError
from megarl.models.adapters import Adapter, Lora
from megarl.models.architecture import Architecture
from megarl.models.file_checks import float32_keys, variant_in_files
from megarl.models.model_folder import model_folder
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.table import read_block
from megarl.training.checkpoint_blocks import Block, BlockReader

_KEY = "base_checksums"


def read_lora_factors(
    checkpoint: BlockReader, adapters: Iterable[Adapter], rank: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    blocks = [
        Block.whole(name, torch.empty(shape, dtype=dtype))
        for adapter in adapters
        for name, shape in zip(adapter.names, adapter.shapes(rank), strict=True)
    ]
    checkpoint.read(blocks)
    return {block.key: block.data for block in blocks}


class MergedWeights:
    def __init__(self, checkpoint: BlockReader, lora: Lora, settings: ModelConfig) -> None:
        self._checkpoint, self._lora, self._dtype = checkpoint, lora, getattr(torch, settings.dtype)
        try:
            self._files = SafetensorsReader(
                model_folder(str(settings.path), weights=True), lora.model.quantization
            )
        except InputError as error:
            raise InputError(f"{error}. The export adds the adapters to the original model") from None
        self._original, self._base = (
            variant_in_files(lora.model, self._files),
            BaseModelChecksums(checkpoint, lora.model),
        )
        wide = float32_keys(lora.model, self._files)
        self.dtypes = {
            key: self._dtype if weight.trained and key not in wide else torch.float32
            for key, weight in lora.model.weight_mapping.items()
        }

    def read(self, keys: list[str]) -> dict[str, Tensor]:
        """These tensors of the table."""
        lora = self._lora
        adapters = (adapter for key in keys for adapter in lora.by_key.get(key, ()))
        factors = read_lora_factors(self._checkpoint, adapters, lora.rank, self._dtype)
        return {key: lora.merged(key, (0, 0), self._read_frozen(key), factors) for key in keys}

    def _read_frozen(self, key: str) -> Tensor:
        weight, shapes = self._original.weight_mapping[key], self._original.shapes
        tensor = torch.empty(weight.shape, dtype=self.dtypes[key])
        read_block(
            weight, [0] * tensor.ndim, tensor, lambda name, at: self._files.read(name, shapes[name], at)
        )
        self._base.check(key, int(checksum(tensor, self._dtype)))
        return tensor


def checksum(block: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the elements' bits. Those of a tensor's blocks add up to its own, however it is cut."""
    bits = block.detach().to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    return bits.sum(dtype=torch.int64)


def checksums_block(checksums: Sequence[int]) -> Block:
    return Block(_KEY, (len(checksums),), (0,), torch.tensor(checksums))


class BaseModelChecksums:
    def __init__(self, checkpoint: BlockReader, model: Architecture) -> None:
        self._checkpoint, self._model = checkpoint.folder, model
        checkpoint.read([block := checksums_block([0] * len(model.weight_mapping))])
        self._checksums = dict(zip(model.weight_mapping, block.data.tolist(), strict=True))

    def check(self, key: str, found: int) -> None:
        if found != self._checksums[key]:
            names = " or ".join(
                dict.fromkeys(mapping.hf_name for mapping in self._model.weight_mapping[key].mappings)
            )
            raise InputError(
                f"model.path: is not the model on which the adapters in {self._checkpoint} were trained: "
                f"{names} differs"
            )
