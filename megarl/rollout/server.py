"""The command line and environment of an SGLang server, and what it can hold."""

import json
import os
from pathlib import Path
from typing import Any

from megarl.config import Config
from megarl.errors import InputError
from megarl.rollout.cpu import PLATFORM
from megarl.rollout.launcher import KEY_VARIABLE
from megarl.training.architecture import Architecture

MODULE = "megarl.rollout.launcher"
# SGLang keeps this many of its context's tokens from a request's prompt and response.
_RESERVED_TOKENS = 2
# Where each option that megarl sets comes from.
_OURS = {
    "model_path": "model.path",
    "dtype": "model.dtype",
    "tp": "rollout.tp",
    "tp_size": "rollout.tp",
    "tensor_parallel_size": "rollout.tp",
    "dp_size": "rollout.engines",
    **dict.fromkeys(("api_key", "admin_api_key"), f"the environment variable {KEY_VARIABLE}"),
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


def check_engine(config: Config, model: Architecture) -> None:
    """Refuses engines that do not divide the model, or cannot hold a prompt with its response."""
    options, tp = server_options(config, on_gpu=True), config.rollout.tp
    if model.heads % tp:
        raise InputError(f"rollout.tp: {tp} does not divide the {model.heads} attention heads of the model")
    if model.kv_heads % tp and tp % model.kv_heads:
        raise InputError(
            f"rollout.tp: {tp} and the {model.kv_heads} key-value heads do not divide each other"
        )
    if model.ffn * int(options.get("ep_size", 1)) % tp:
        raise InputError(f"rollout.tp: {tp} does not divide the {model.ffn} hidden units of the model's MLP")
    context, limited_by = model.context
    prompt_limit(config, context - _RESERVED_TOKENS, f"the model's {limited_by}")
    for name in {"context_length", "max_total_tokens"} & options.keys():
        prompt_limit(config, int(options[name]) - _RESERVED_TOKENS, f"rollout.sglang.{name}")


def prompt_limit(config: Config, capacity: int, limited_by: str) -> int:
    """The longest prompt that is sampled. The engine's own limit must never decide what is truncated."""
    response, prompt = config.rollout.max_new_tokens, config.data.max_prompt_tokens
    if response + (prompt or 1) > capacity:
        keys = "data.max_prompt_tokens + " * bool(prompt) + "rollout.max_new_tokens"
        asked = f"{prompt} + {response}" if prompt else response
        raise InputError(f"{keys}: {asked} tokens do not fit; {limited_by} allows {capacity} with the prompt")
    # The engine also wants a few tokens to spare after a prompt, however short the response.
    return min(prompt or capacity, capacity - max(response, 5))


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


def server_env(address: str, key: str, tp: int, *, on_gpu: bool) -> dict[str, str]:
    env = {
        KEY_VARIABLE: key,
        "SGLANG_HOST_IP": address,  # else it finds its address by way of a public DNS server's
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        "HF_HUB_OFFLINE": "1",  # the model is already on the node
    }
    if tp > 1 and not on_gpu:  # else it wants a NUMA node for each rank
        env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([f"0-{(os.cpu_count() or 1) - 1}"] * tp)
    return env if on_gpu else env | {"SGLANG_PLATFORM": PLATFORM, "TORCHDYNAMO_DISABLE": "1"}
