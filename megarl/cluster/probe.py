"""The rank that `megarl doctor` runs on each device."""

import os
import time
from collections import Counter

import torch
import torch.distributed as dist

from megarl.cluster.doctor import Finding, check_shared_memory, check_versions
from megarl.cluster.rank import Rank
from megarl.training.device import backend, device, synchronize


class Probe(Rank):
    def inspect(self) -> tuple[str, list[Finding]]:
        """The node's versions, and all that was found on it."""
        versions = check_versions()
        return versions.detail, [versions, self._check_devices(), check_shared_memory()]

    def all_reduce(self) -> Finding:
        ranks = dist.get_world_size()
        numbers = torch.full((2**26 if torch.cuda.is_available() else 2**22,), 1.0, device=device())
        dist.all_reduce(numbers)  # the first one also connects
        synchronize()
        right, start = bool((numbers == ranks).all()), time.perf_counter()
        dist.all_reduce(numbers)
        synchronize()
        rate = numbers.nbytes / (time.perf_counter() - start) / 1e9
        outcome = f"{rate:.2f} GB/s" if right else "the sum is wrong"
        return Finding(right, "all-reduce", f"{ranks} ranks over {backend()}: {outcome}")

    @staticmethod
    def _check_devices() -> Finding:
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        kinds = Counter(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus)
        if kinds and torch.cuda.is_available():
            return Finding(
                len(kinds) == 1, "devices", "; ".join(f"{n} x {kind}" for kind, n in kinds.items())
            )
        if os.environ.get("CUDA_VISIBLE_DEVICES"):
            return Finding(False, "devices", f"torch cannot use the GPUs; it needs CUDA {torch.version.cuda}")
        return Finding(True, "devices", f"no GPU; a CPU with {torch.backends.cpu.get_cpu_capability()}")
