"""The device of this rank, and moving tensors off it."""

from collections.abc import Iterable

import torch
from torch import Tensor


def device() -> torch.device:
    on_gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"


def synchronize() -> None:
    """Waits for the work that this thread has queued."""
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()


class Parking:
    """Frees the device memory behind some tensors and brings it back, leaving every view of it valid."""

    def __init__(self, tensors: Iterable[Tensor], *, keep_contents: bool = True) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in storages.values()]
        self._keep_contents = keep_contents
        self._copies: list[Tensor] = []
        self.parked = False

    def park(self) -> None:
        if self.parked:
            return
        if self._keep_contents:
            pinned = torch.cuda.is_available()
            self._copies = self._copies or [
                torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for _, size in self._storages
            ]
            for (storage, _), copy in zip(self._storages, self._copies, strict=True):
                copy.untyped_storage().copy_(storage)
        for storage, _ in self._storages:
            storage.resize_(0)
        self.parked = True

    def restore(self) -> None:
        if not self.parked:
            return
        for index, (storage, size) in enumerate(self._storages):
            storage.resize_(size)
            if self._keep_contents:
                storage.copy_(self._copies[index].untyped_storage())
        self.parked = False
