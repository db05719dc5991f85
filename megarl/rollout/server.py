"""The command line and environment of an SGLang server."""

import json
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.errors import InputError
from megarl.rollout.cpu import PLATFORM

MODULE = "sglang.launch_server"
# SGLang keeps this many of its context's tokens from a request's prompt and response.
RESERVED_TOKENS = 2
# Where each option that megarl sets comes from.
_OURS = {
    "model_path": "model.path",
    "dtype": "model.dtype",
    "tp": "rollout.tp",
    "tp_size": "rollout.tp",
    "tensor_parallel_size": "rollout.tp",
    "dp_size": "rollout.engines",
    **dict.fromkeys(
        ("host", "port", "base_gpu_id", "nnodes", "node_rank", "dist_init_addr"), "the placement"
    ),
}
_ON_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "max_total_tokens": 16384,  # else the cache takes most of the host's memory
    "disable_overlap_schedule": True,
    "sleep_on_idle": True,  # else the scheduler spins on a core
}


def server_options(config: Config, *, on_gpu: bool) -> dict[str, Any]:
    """What all of a run's servers have in common."""
    users = {key.lstrip("-").replace("-", "_"): value for key, value in config.rollout.sglang.items()}
    for key in users.keys() & _OURS.keys():
        raise InputError(f"rollout.sglang.{key}: follows from {_OURS[key]}")
    options: dict[str, Any] = {
        "dtype": config.model.dtype,
        "tp_size": config.rollout.tp,
        "skip_server_warmup": True,
        "log_level_http": "warning",
        "enable_return_routed_experts": config.actor.replay_experts,
        "enable_memory_saver": on_gpu and config.cluster.colocate,
    }
    if on_gpu and config.cluster.colocate:  # leaves room for the actor's weights during a sync
        options["mem_fraction_static"] = 0.6
    return options | ({} if on_gpu else _ON_CPU) | users


def server_args(folder: Path, options: dict[str, Any]) -> list[str]:
    args = [f"--model-path={folder}"]
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if value is True:
            args.append(flag)
        elif isinstance(value, list):
            args += [flag, *map(str, value)]
        elif value is not False and value is not None:
            args.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    return args


def server_env(address: str, *, on_gpu: bool) -> dict[str, str]:
    env = {
        "SGLANG_HOST_IP": address,  # else it finds its address by way of a public DNS server's
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        "HF_HUB_OFFLINE": "1",  # the model is already on the node
    }
    return env if on_gpu else env | {"SGLANG_PLATFORM": PLATFORM, "TORCHDYNAMO_DISABLE": "1"}
