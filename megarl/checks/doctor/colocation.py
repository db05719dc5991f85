"""Checks what colocation needs: passing weights by CUDA IPC, and freeing an engine's GPU memory."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.checks.doctor.child import in_new_processes
from megarl.config import Config
from megarl.errors import RunError
from megarl.sync.buckets import flatten
from megarl.sync.senders import make_handle, shareable_buffer
from megarl.training.device import device, synchronize

_PAUSED_BYTES = 2**28


def share_between_processes(config: Config, folder: Path) -> str:
    manifest, flat = flatten(_random_weights())
    flat = shareable_buffer(len(flat)).copy_(flat)
    synchronize()
    if not in_new_processes(1, _reads_same_weights, make_handle(manifest, flat)):
        raise RunError("wrong result: the weights that the second process read differ from the first's")
    return f"a second process read {flat.nbytes / 2**20:.0f} MiB of weights on {flat.device}"


def _random_weights() -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(0)
    return {name: torch.randn(1024, 1024, generator=random).to(device(), torch.bfloat16) for name in "ab"}


def _reads_same_weights(rank: int, handle: str) -> bool:
    """Opens the IPC handle as an engine does."""
    from sglang.srt.utils.common import MultiprocessingSerializer
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    monkey_patch_torch_reductions()
    bucket = FlattenedTensorBucket(**MultiprocessingSerializer.deserialize(handle))
    received = dict(bucket.reconstruct_tensors())
    return all(torch.equal(received[name], weight) for name, weight in _random_weights().items())


def memory_saver(config: Config, folder: Path) -> str:
    with _saver().configure_subprocess():  # a new process must preload the saver's library
        return in_new_processes(1, _pause_and_resume)


def _pause_and_resume(rank: int) -> str:
    saver = _saver()
    with saver.region("weights"):
        weights = torch.zeros(_PAUSED_BYTES, dtype=torch.uint8, device=device())
    synchronize()
    before = torch.cuda.mem_get_info()[0]
    saver.pause("weights")
    freed = torch.cuda.mem_get_info()[0] - before
    saver.resume("weights")
    detail = f"pausing freed {freed / 2**20:.0f} of {_PAUSED_BYTES / 2**20:.0f} MiB"
    if freed < _PAUSED_BYTES / 2:  # a loose limit, since other processes may allocate meanwhile
        raise RunError(detail)
    if weights.fill_(7).min() != 7:
        raise RunError("wrong result: the resumed memory does not keep what is written to it")
    return detail


def _saver() -> Any:
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    return TorchMemorySaverAdapter.create(enable=True)
