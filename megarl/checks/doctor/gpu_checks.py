"""The list of checks of this host's GPUs, with what each one needs and a hint for when it fails."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from megarl.checks.doctor.isolation import Check, run_in_subprocess
from megarl.checks.finding import Finding
from megarl.config import Config
from megarl.errors import InputError, suggest

_RUN_TIMEOUT = 1200  # seconds; an engine compiles kernels when it first starts

CHECKS = (
    Check(
        "toolchain",
        "megarl.checks.doctor.toolchain:compile_and_run",
        role="rollout",
        hint="install g++ and the CUDA toolkit of torch's major version, and point CUDA_HOME at it",
    ),
    Check(
        "logprobs",
        "megarl.checks.doctor.kernel_checks:logprob_head",
        hint="Triton needs a C compiler, Python's headers (python3-dev) and a cache that it can write to",
    ),
    Check(
        "attention",
        "megarl.checks.doctor.kernel_checks:packed_attention",
        hint="actor.megatron.attention_backend=flash replaces cuDNN's kernel with FlashAttention, which "
        "needs compute capability 8.0; model.dtype=float32 trains without either",
    ),
    Check(
        "sinks",
        "megarl.checks.doctor.kernel_checks:attention_with_sinks",
        hint="fix the attention check first. Only gpt-oss and Gemma need sinks or sliding windows",
    ),
    Check(
        "delta-net",
        "megarl.checks.doctor.kernel_checks:delta_net",
        library="fla",
        on_cpu=False,
        hint="install the fla-core that constraints.txt pins. Only Qwen3.5 and Qwen3-Next need it",
    ),
    Check(
        "images",
        "megarl.checks.doctor.vision_check:images",
        hint="fix the attention check first. Only training on images needs this",
    ),
    Check(
        "sparse-attention",
        "megarl.checks.doctor.sparse_checks:selection_and_attention",
        hint="fix the logprobs check first. Only GLM-5 and DeepSeek-V3.2 need sparse attention",
    ),
    Check(
        "transformer-engine",
        "megarl.checks.doctor.update_checks:transformer_engine",
        library="transformer_engine",
        on_cpu=False,
        hint="install the library as docker/install/kernels.sh does, or set actor.transformer_engine=false",
    ),
    Check(
        "fp8",
        "megarl.checks.doctor.update_checks:fp8",
        library="transformer_engine",
        capability=(8, 9),
        on_cpu=False,
        hint="fix the transformer-engine check first, or leave actor.fp8 off",
    ),
    Check(
        "apex",
        "megarl.checks.doctor.update_checks:apex",
        library="fused_weight_gradient_mlp_cuda",
        on_cpu=False,
        hint="build Apex again for this torch and GPU, or uninstall it: nothing requires it",
    ),
    Check(
        "cpu-adam",
        "megarl.checks.doctor.update_checks:cpu_adam",
        on_cpu=False,
        hint="raise `ulimit -l`, as CPU Adam pins host memory; or use actor.optimizer_offload instead",
    ),
    Check(
        "deepep",
        "megarl.checks.doctor.update_checks:deepep",
        library="deep_ep",
        gpus=2,
        capability=(9, 0),
        on_cpu=False,
        hint="DeepEP needs NVLink and a CUDA toolkit; or leave actor.deep_ep off",
    ),
    Check(
        "ipc",
        "megarl.checks.doctor.colocation:share_between_processes",
        hint="start the container with --ipc=host; or leave cluster.colocate off",
    ),
    Check(
        "memory-saver",
        "megarl.checks.doctor.colocation:memory_saver",
        role="rollout",
        on_cpu=False,
        hint="fix the toolchain check first, and run this on an idle GPU; or leave cluster.colocate off",
    ),
    Check(
        "nccl",
        "megarl.checks.doctor.tiny_runs:separate",
        role="controller",
        gpus=2,
        timeout=_RUN_TIMEOUT,
        hint="fix the toolchain check first; then add cluster.env.NCCL_DEBUG=INFO and read the logs. "
        "If the broadcast hangs, try cluster.env.NCCL_P2P_DISABLE=1",
    ),
    Check(
        "colocated",
        "megarl.checks.doctor.tiny_runs:colocated",
        role="controller",
        timeout=_RUN_TIMEOUT,
        hint="fix the toolchain, ipc and memory-saver checks first; or leave cluster.colocate off",
    ),
)


@dataclass(frozen=True)
class Hardware:
    gpus: int
    capability: tuple[int, int]  # of the first GPU, which is the one that the checks use


def find_hardware() -> Hardware:
    if torch.cuda.is_available():
        return Hardware(torch.cuda.device_count(), torch.cuda.get_device_capability(0))
    return Hardware(0, (0, 0))


def select_checks(names: Sequence[str]) -> list[Check]:
    known = {check.name: check for check in CHECKS}
    unknown = [name for name in names if name not in known]
    if unknown:
        hint = suggest(unknown[0], known) or f"; the checks are {', '.join(known)}"
        raise InputError(f"--only: no check is named {', '.join(unknown)}{hint}")
    return [check for check in CHECKS if check.name in names]


def why_skipped(check: Check, hardware: Hardware, *, named: bool) -> str | None:
    """Returns None if the check should run. Without a GPU, only checks `named` with --only do."""
    if not hardware.gpus and not check.on_cpu:
        return "needs a GPU"
    if not hardware.gpus:
        return None if named else f"no GPU; --only {check.name} runs it on the CPU"
    if check.library and importlib.util.find_spec(check.library) is None:
        return f"{check.library} is not installed"
    if hardware.gpus < check.gpus:
        return f"needs {check.gpus} GPUs"
    if hardware.capability < check.capability:
        return "needs compute capability {}.{}".format(*check.capability)
    return None


def examine_host(
    config: Config, named: Sequence[Check], logs: Path, timeout: float | None
) -> Iterator[Finding]:
    """Runs the `named` checks, or if there are none, all that this host can run."""
    hardware = find_hardware()
    for check in named or CHECKS:
        if reason := why_skipped(check, hardware, named=bool(named)):
            yield Finding("skipped", check.name, reason)
        else:
            yield run_in_subprocess(check, config, logs / check.name, timeout or check.timeout)
