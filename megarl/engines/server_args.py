"""Builds the command line and the environment of an SGLang server from the config."""

import os
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.engines.cpu import PLATFORM
from megarl.engines.delta_support import DELTA_LOADER, sync_mode
from megarl.engines.launcher import FORK_VARIABLE, KEY_VARIABLE
from megarl.engines.memory_fraction import ASSUMED_GPU_BYTES, GIB, default_mem_fraction
from megarl.engines.options import as_arguments, user_options
from megarl.engines.served_model import ServedModel
from megarl.engines.sharding import Sharding
from megarl.engines.speculation import speculation_options

_CPU_OPTIONS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "max_total_tokens": 16384,  # else the cache takes most of the host's memory
    "disable_overlap_schedule": True,
    "sleep_on_idle": True,  # else the scheduler spins on a core
}
_COLOCATED_OPTIONS = {
    "enable_memory_saver": True,
    "disable_prefill_cuda_graph": True,  # the memory saver cannot free these graphs
}
# Under an option that starts with one of these, an engine may hold tensors that no weight sync sends.
_LOADING_OPTIONS = ("load_", "model_", "quantiz", "torchao", "speculative", "weight_cache")


def server_options(
    config: Config,
    *,
    on_gpu: bool,
    model: ServedModel | None = None,
    gpu_bytes: float | None = None,
    capability: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Returns a server's SGLang options, except for its address, ports and GPUs. The user's options win.

    Without `model`, those that depend on the model are left out.
    """
    from_user = user_options(config)
    for_model = model.options(on_gpu=on_gpu, capability=capability) if model else {}
    options: dict[str, Any] = {
        "dtype": config.model.dtype,
        "tp_size": config.rollout.tp,
        "skip_server_warmup": True,
        "log_level_http": "warning",
        "enable_return_routed_experts": config.actor.replay_experts,
    }
    options |= speculation_options(config)
    if sync_mode(config) != "full":
        loaders = from_user.get("custom_weight_loader") or []
        if isinstance(loaders, str):
            loaders = [loaders]
        from_user = from_user | {"custom_weight_loader": [DELTA_LOADER, *loaders]}
    if not on_gpu:
        return options | _CPU_OPTIONS | for_model | from_user
    if config.cluster.colocate:
        gpu_bytes = gpu_bytes or (config.cluster.gpu_memory_gb or 0) * GIB or ASSUMED_GPU_BYTES
        options |= _COLOCATED_OPTIONS | {"mem_fraction_static": default_mem_fraction(config, gpu_bytes)}
    if config.actor.replay_experts:
        sharding = Sharding.of(config)
        if not sharding.all_to_all:
            options["moe_runner_backend"] = "triton"  # as on Hopper; Blackwell's default records no experts
            if sharding.attn_dp > 1:
                options["disable_prefill_cuda_graph"] = True  # see `engine_checks._replay_problem`
    return options | for_model | from_user


def frees_graphs(config: Config) -> bool:
    """Returns whether colocated engines also free their CUDA graphs while the actor trains."""
    options = server_options(config, on_gpu=True)
    breakable = options.get("debug_cuda_graph") or any(
        "breakable" in str(value) for key, value in options.items() if key.startswith("cuda_graph")
    )
    return bool(
        options.get("enable_memory_saver") and options.get("disable_prefill_cuda_graph") and not breakable
    )


def can_start_empty(config: Config) -> bool:
    """Returns whether engines can skip reading weights from disk, because a sync replaces them all."""
    return loading_option(config) is None


def loading_option(config: Config) -> str | None:
    """Returns a key of `rollout.sglang` that changes how an engine loads its weights, if there is one."""
    keys = [key for key in user_options(config) if key.startswith(_LOADING_OPTIONS)]
    if config.rollout.speculation == "mtp":  # then the sync sends the draft's weights too
        keys = [key for key in keys if not key.startswith("speculative")]
    return next(iter(keys), None)


def server_args(folder: Path, options: dict[str, Any]) -> list[str]:
    return [f"--model-path={folder}", *as_arguments(options)]


def server_env(config: Config, address: str, key: str, *, on_gpu: bool) -> dict[str, str]:
    """Returns the environment variables that SGLang and the launcher read."""
    env = {
        KEY_VARIABLE: key,
        "SGLANG_HOST_IP": address,  # otherwise it finds its address by connecting towards a public DNS server
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        "HF_HUB_OFFLINE": "1",  # the model is already on the node
        "SGLANG_MAMBA_CONV_DTYPE": config.model.dtype,  # for the convolution state of recurrent layers
    }
    if not on_gpu:
        env |= {"SGLANG_PLATFORM": PLATFORM, "TORCHDYNAMO_DISABLE": "1"}
        if config.rollout.tp > 1:  # otherwise SGLang wants a NUMA node for each rank
            all_cores = f"0-{(os.cpu_count() or 1) - 1}"
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([all_cores] * config.rollout.tp)
        else:
            env[FORK_VARIABLE] = "1"
    elif frees_graphs(config):
        env["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"
    return env
