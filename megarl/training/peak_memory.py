"""The most memory that this rank has needed."""

import functools
import resource

import torch

from megarl.training.device import on_gpu


def log_peak_memory() -> float:
    """The peak since the rank started, in GiB: of its tensors on a GPU, or of its whole process on a CPU.

    Each new peak also goes to the rank's own log.
    """
    if on_gpu():
        peak = torch.cuda.max_memory_allocated() / 2**30
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # which is in KiB
    _print_once(f"peak memory: {peak:.1f} GiB")
    return peak


@functools.cache
def _print_once(line: str) -> None:
    print(line, flush=True)
