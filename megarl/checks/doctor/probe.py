"""The Ray worker that `megarl doctor` starts on each device, to inspect its node and join an all-reduce."""

import importlib.metadata
import os
import shutil
import time
from collections import Counter

import torch
import torch.distributed as dist

from megarl.checks.finding import Finding
from megarl.cluster.distributed_worker import DistributedWorker
from megarl.config import Config
from megarl.errors import InputError
from megarl.rewards.settings import check_node
from megarl.sandbox.untrusted import SandboxError, check_sandbox
from megarl.training.device import backend, device, synchronize

_OTHER_PACKAGES = (
    "megarl",
    "torch",
    "transformers",
    "transformer-engine",
    "apex",
)  # shown, though not pinned
_MIN_SHARED_BYTES = 2**30  # Docker's default of 64 MB is too little for NCCL and for Ray's object store


class Probe(DistributedWorker):
    def inspect(self, run: Config) -> tuple[str, list[Finding]]:
        """Returns the node's package versions as text, and all findings about the node."""
        versions = check_versions()
        return versions.detail, [versions, check_devices(), check_shared_memory(), check_code_sandbox(run)]

    def all_reduce(self) -> Finding:
        ranks = dist.get_world_size()
        numbers = torch.full((2**26 if torch.cuda.is_available() else 2**22,), 1.0, device=device())
        dist.all_reduce(numbers)  # the first one also connects the ranks, so it is not timed
        synchronize()
        is_correct = bool((numbers == ranks).all())
        start = time.perf_counter()
        dist.all_reduce(numbers)
        synchronize()
        rate = numbers.nbytes / (time.perf_counter() - start) / 1e9
        outcome = f"{rate:.2f} GB/s" if is_correct else "the sum is wrong"
        hint = "a link corrupts data; try cluster.env.NCCL_P2P_DISABLE=1, and have the hardware checked"
        return Finding.of(is_correct, "all-reduce", f"{ranks} ranks over {backend()}: {outcome}", hint)


def check_versions() -> Finding:
    requirements = importlib.metadata.requires("megarl") or []
    pins = dict(line.split("==") for line in requirements if "==" in line and ";" not in line)
    found = {name: _version(name) for name in (*pins, *_OTHER_PACKAGES)}
    wrong = [f"{name}=={pin}" for name, pin in pins.items() if found[name] != pin]
    detail = ", ".join(f"{name} {version}" for name, version in found.items())
    return Finding.of(not wrong, "versions", detail, f"install {' '.join(wrong)}")


def check_devices() -> Finding:
    if torch.cuda.is_available():
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        kinds = Counter(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus)
        detail = "; ".join(f"{count} x {kind}" for kind, count in kinds.items())
        hint = "the GPUs differ; set CUDA_VISIBLE_DEVICES to GPUs of one kind"
        return Finding.of(len(kinds) == 1, "devices", detail, hint)
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        hint = f"install a driver for CUDA {torch.version.cuda}"
        return Finding("FAILED", "devices", "torch cannot use the GPUs", hint)
    return Finding("ok", "devices", f"no GPU; a CPU with {torch.backends.cpu.get_cpu_capability()}")


def check_shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free
    hint = "start the container with --shm-size or --ipc=host"
    return Finding.of(free >= _MIN_SHARED_BYTES, "shared memory", f"{free / 2**30:.1f} GiB free", hint)


def check_code_sandbox(run: Config) -> Finding:
    """Fails only if the run has a `code` reward, since other runs need no sandbox."""
    is_needed = any(each.reward.function == "code" for each in run.task_configs.values())
    try:
        if is_needed:
            check_node(run)
        else:
            check_sandbox()
    except InputError as error:
        return Finding("FAILED", "sandbox", str(error))
    except SandboxError as error:
        return Finding("skipped", "sandbox", f"the code reward would not run here: {error}")
    return Finding("ok", "sandbox", "runs programs for the code reward")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
