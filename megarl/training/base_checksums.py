"""What a LoRA checkpoint knows of the frozen model: a checksum for each tensor of the table, in its order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.training.checkpoint_blocks import Block, BlockReader

_KEY = "base_checksums"


def checksum(block: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the elements' bits. Those of a tensor's blocks add up to its own, however it is cut."""
    bits = block.detach().to(dtype).view(torch.int16 if dtype.itemsize == 2 else torch.int32)
    return bits.sum(dtype=torch.int64)


def checksums_block(checksums: Sequence[int]) -> Block:
    return Block(_KEY, (len(checksums),), (0,), torch.tensor(checksums))


class StoredBase:
    def __init__(self, checkpoint: BlockReader, model: Architecture) -> None:
        self._checkpoint, self._model = checkpoint.folder, model
        checkpoint.read([block := checksums_block([0] * len(model.table))])
        self._checksums = dict(zip(model.table, block.data.tolist(), strict=True))

    def check(self, key: str, found: int) -> None:
        if found != self._checksums[key]:
            names = " or ".join(dict.fromkeys(link.name for link in self._model.table[key].links))
            raise InputError(
                f"model.path: is not the model on which the adapters in {self._checkpoint} were trained: "
                f"{names} differs"
            )
