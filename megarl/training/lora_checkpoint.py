"""LoRA checkpoints: identifying their base model, reading their adapters, and merging the two.

A LoRA checkpoint holds no frozen weights, only a checksum for each, in the order of the weight mapping.
Resuming and exporting compare those with `model.path`, so that adapters never land on the wrong model.
"""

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

_CHECKSUMS_KEY = "base_checksums"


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
    """Reads the base model's tensors from its files, and adds a checkpoint's adapters to them."""

    def __init__(self, checkpoint: BlockReader, lora: Lora, settings: ModelConfig) -> None:
        self._checkpoint = checkpoint
        self._lora = lora
        self._dtype = getattr(torch, settings.dtype)
        try:
            self._files = SafetensorsReader(
                model_folder(str(settings.path), weights=True), lora.model.quantization
            )
        except InputError as error:
            raise InputError(f"{error}. The export adds the adapters to the original model") from None
        self._original = variant_in_files(lora.model, self._files)
        self._checksums = BaseModelChecksums(checkpoint, lora.model)
        in_float32 = float32_keys(lora.model, self._files)
        self.dtypes = {
            key: self._dtype if weight.trained and key not in in_float32 else torch.float32
            for key, weight in lora.model.weight_mapping.items()
        }

    def read(self, keys: list[str]) -> dict[str, Tensor]:
        """Returns the merged Megatron tensors with these keys."""
        lora = self._lora
        adapters = (adapter for key in keys for adapter in lora.by_key.get(key, ()))
        factors = read_lora_factors(self._checkpoint, adapters, lora.rank, self._dtype)
        return {key: lora.merged(key, (0, 0), self._read_frozen(key), factors) for key in keys}

    def _read_frozen(self, key: str) -> Tensor:
        weight = self._original.weight_mapping[key]
        shapes = self._original.shapes
        tensor = torch.empty(weight.shape, dtype=self.dtypes[key])
        read_block(
            weight, [0] * tensor.ndim, tensor, lambda name, block: self._files.read(name, shapes[name], block)
        )
        self._checksums.check(key, int(checksum(tensor, self._dtype)))
        return tensor


def checksum(block: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums the elements' bits. However a tensor is sharded, its shards' checksums add up to its own."""
    bits = block.detach().to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    return bits.sum(dtype=torch.int64)


def checksums_block(checksums: Sequence[int]) -> Block:
    return Block(_CHECKSUMS_KEY, (len(checksums),), (0,), torch.tensor(checksums))


class BaseModelChecksums:
    """The checksums that a LoRA checkpoint recorded of its frozen base model."""

    def __init__(self, checkpoint: BlockReader, model: Architecture) -> None:
        self._folder = checkpoint.folder
        self._model = model
        block = checksums_block([0] * len(model.weight_mapping))
        checkpoint.read([block])
        self._checksums = dict(zip(model.weight_mapping, block.data.tolist(), strict=True))

    def check(self, key: str, found: int) -> None:
        if found != self._checksums[key]:
            names = " or ".join(
                dict.fromkeys(mapping.hf_name for mapping in self._model.weight_mapping[key].mappings)
            )
            raise InputError(
                f"model.path: is not the model on which the adapters in {self._folder} were trained: "
                f"{names} differs"
            )
