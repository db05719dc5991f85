"""This rank's device: which it is, copies to it, offloading from it, and its peak memory."""

import functools
import gc
import resource
import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.cuda._pin_memory_utils import pin_memory, unpin_memory


def on_gpu() -> bool:
    return torch.cuda.is_available()


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu() else torch.device("cpu")


def backend() -> str:
    return "nccl" if on_gpu() else "gloo"


def smallest_gpu_bytes() -> float | None:
    """Returns the memory of the smallest GPU among all ranks, or None on CPUs. Every rank must call this."""
    local_bytes = torch.cuda.get_device_properties(device()).total_memory if on_gpu() else 0
    size = torch.tensor(local_bytes, device=device())
    dist.all_reduce(size, dist.ReduceOp.MIN)
    return int(size) or None


def to_device(tensor: Tensor) -> Tensor:
    """Copies a tensor to the device asynchronously, where a plain `to` would wait for all queued work."""
    return tensor.pin_memory().to(device(), non_blocking=True) if on_gpu() else tensor


def pinned_bytes(size: int) -> Tensor:
    """Allocates host memory that stays pinned for as long as the returned tensor (not a view) lives.

    Torch's own `pin_memory=True` would round the size up to a power of two, and never free it.
    """
    memory = torch.empty(size, dtype=torch.uint8)
    if on_gpu() and size:
        pin_memory(memory.data_ptr(), size)
        weakref.finalize(memory, unpin_memory, memory.data_ptr())
    return memory


def synchronize() -> None:
    """Waits for the work that this thread has queued."""
    if on_gpu():
        torch.cuda.current_stream().synchronize()


def release_cache() -> None:
    """Empties torch's caching allocator, so that a colocated engine can use the memory."""
    if on_gpu():
        gc.collect()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


class Offloader:
    """Moves tensors' storage to host memory and back, so that every view of them stays valid.

    With `keep_contents=False` the storage is only freed and reallocated, which suits gradients.
    """

    def __init__(self, tensors: Iterable[Tensor], *, keep_contents: bool = True) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in storages.values()]
        self._keep_contents = keep_contents
        self._copies: list[Tensor] = []
        self.is_offloaded = False

    def offload(self) -> None:
        if self.is_offloaded:
            return
        if self._keep_contents:
            pieces = self._pieces()
            if not self._copies:
                self._copies = [torch.empty(len(p), dtype=torch.uint8, pin_memory=on_gpu()) for p in pieces]
            _copy_all(self._copies, pieces)
        for storage, _ in self._storages:
            storage.resize_(0)
        self.is_offloaded = True

    def reload(self) -> None:
        if not self.is_offloaded:
            return
        for storage, size in self._storages:
            storage.resize_(size)
        if self._keep_contents:
            _copy_all(self._pieces(), self._copies)
        self.is_offloaded = False

    def _pieces(self) -> list[Tensor]:
        """Cuts the storages into powers of two, since torch rounds pinned allocations up to those."""
        pieces: list[Tensor] = []
        for storage, size in self._storages:
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            powers = [2**bit for bit in reversed(range(size.bit_length())) if size & 2**bit]
            pieces += whole.split(powers) if size else []
        return pieces


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
    synchronize()


def log_peak_memory() -> float:
    """Returns this rank's peak memory so far in GiB: of its tensors on a GPU, or of its process on a CPU.

    Each new peak is also printed to the rank's log.
    """
    if on_gpu():
        peak = torch.cuda.max_memory_allocated() / 2**30
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # ru_maxrss is in KiB
    _print_once(f"peak memory: {peak:.1f} GiB")
    return peak


@functools.cache
def _print_once(line: str) -> None:
    print(line, flush=True)
