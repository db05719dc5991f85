"""The command line and environment of an SGLang server, and what it can hold."""

import os
from pathlib import Path
from typing import Any

from megarl.cluster.role_variables import check_role_variables
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.config.validation import CAP_KEY, validation_configs
from megarl.engines.cpu import PLATFORM
from megarl.engines.delta_support import DELTA_LOADER, sync_mode
from megarl.engines.launcher import FORK_VARIABLE, KEY_VARIABLE
from megarl.engines.memory_fraction import ASSUMED_GPU_BYTES, GIB, default_mem_fraction
from megarl.engines.options import as_arguments, check_options, get_option, users_options
from megarl.engines.served_model import ServedModel
from megarl.engines.sharding import Sharding, check_sharding
from megarl.errors import InputError
from megarl.models.architecture import Architecture

# SGLang keeps this many of its context's tokens from a request's prompt and response.
_RESERVED_TOKENS = 2
_ON_CPU = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "max_total_tokens": 16384,  # else the cache takes most of the host's memory
    "disable_overlap_schedule": True,
    "sleep_on_idle": True,  # else the scheduler spins on a core
}
_COLOCATED = {
    "enable_memory_saver": True,
    "disable_prefill_cuda_graph": True,  # the memory saver cannot free these graphs
}
# These choose the experts inside one kernel, and so record none.
_OPAQUE_MOE_BACKENDS = ("flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4", "triton_kernel")
# Under any other, a rank records the experts of other tokens than those that it reports them for.
_RECORDING_ALL_TO_ALL = (None, "deepep", "deepep_v2")
# The starts of the options under which an engine may hold tensors that no sync sends.
_LOADING_OPTIONS = ("load_", "model_", "quantiz", "torchao", "speculative", "weight_cache")


def server_options(
    config: Config,
    *,
    on_gpu: bool,
    model: ServedModel | None = None,
    gpu_bytes: float | None = None,
    capability: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """All but a server's place and ports. Without `model`, only what any model's server would have."""
    users = users_options(config)
    of_model = model.options(on_gpu=on_gpu, capability=capability) if model else {}
    options: dict[str, Any] = {
        "dtype": config.model.dtype,
        "tp_size": config.rollout.tp,
        "skip_server_warmup": True,
        "log_level_http": "warning",
        "enable_return_routed_experts": config.actor.replay_experts,
    }
    if sync_mode(config) != "full":
        theirs = users.get("custom_weight_loader") or []
        users = users | {
            "custom_weight_loader": [DELTA_LOADER, *([theirs] if isinstance(theirs, str) else theirs)]
        }
    if not on_gpu:
        return options | _ON_CPU | of_model | users
    if config.cluster.colocate:
        gpu_bytes = gpu_bytes or (config.cluster.gpu_memory_gb or 0) * GIB or ASSUMED_GPU_BYTES
        options |= _COLOCATED | {"mem_fraction_static": default_mem_fraction(config, gpu_bytes)}
    if config.actor.replay_experts:
        sharding = Sharding.of(config)
        if not sharding.all_to_all:
            options["moe_runner_backend"] = "triton"  # as on Hopper; Blackwell's default records no experts
            if sharding.attn_dp > 1:
                options["disable_prefill_cuda_graph"] = True  # see `_replay_problem`
    return options | of_model | users


def frees_graphs(config: Config) -> bool:
    """Whether engines on GPUs also free their CUDA graphs while the actor trains."""
    options = server_options(config, on_gpu=True)
    breakable = options.get("debug_cuda_graph") or any(
        "breakable" in str(value) for key, value in options.items() if key.startswith("cuda_graph")
    )
    return bool(
        options.get("enable_memory_saver") and options.get("disable_prefill_cuda_graph") and not breakable
    )


def can_start_empty(config: Config) -> bool:
    """Whether a sync replaces every tensor that an engine would read from disk."""
    return _loading_option(config) is None


def _loading_option(config: Config) -> str | None:
    return next((key for key in users_options(config) if key.startswith(_LOADING_OPTIONS)), None)


def server_args(folder: Path, options: dict[str, Any]) -> list[str]:
    return [f"--model-path={folder}", *as_arguments(options)]


def server_env(config: Config, address: str, key: str, *, on_gpu: bool) -> dict[str, str]:
    """SGLang's own variables."""
    env = {
        KEY_VARIABLE: key,
        "SGLANG_HOST_IP": address,  # else it finds its address by way of a public DNS server's
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        "HF_HUB_OFFLINE": "1",  # the model is already on the node
        "SGLANG_MAMBA_CONV_DTYPE": config.model.dtype,  # of recurrent layers' recent inputs
    }
    if not on_gpu:
        env |= {"SGLANG_PLATFORM": PLATFORM, "TORCHDYNAMO_DISABLE": "1"}
        if config.rollout.tp > 1:  # else it wants a NUMA node for each rank
            all_cores = f"0-{(os.cpu_count() or 1) - 1}"
            env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([all_cores] * config.rollout.tp)
        else:
            env[FORK_VARIABLE] = "1"
    elif frees_graphs(config):
        env["SGLANG_MEMORY_SAVER_CUDA_GRAPH"] = "1"
    return env


def check_engine(config: Config, model: Architecture, *, train: bool = True) -> None:
    """Refuses engines that would not start, or cannot hold a prompt with its response."""
    check_options(config)
    check_role_variables(config)
    check_sharding(config, model)
    formats_differ = model.quantization or config.rollout.quantization != "none"
    if train and formats_differ and (option := _loading_option(config)):
        raise InputError(
            f"rollout.sglang.{option}: the engines would read the model's files, "
            "whose weights are not in the format that the actor sends"
        )
    options = server_options(config, on_gpu=True)
    if config.actor.replay_experts:
        _check_replay(options, Sharding.of(config))
    prompt_limits(config, *_stated_capacity(options, model))


def _check_replay(options: dict[str, Any], sharding: Sharding) -> None:
    if (backend := get_option(options, "moe_runner_backend")) in _OPAQUE_MOE_BACKENDS:
        raise InputError(
            f"rollout.sglang.moe_runner_backend: {backend} records no experts for actor.replay_experts; "
            "triton and flashinfer_trtllm_routed do"
        )
    graphs = options.get("cuda_graph_config")
    named = get_option(options, "cuda_graph_backend_prefill") or (
        isinstance(graphs, dict) and graphs.get("prefill", {}).get("backend")
    )
    graphs_on = named != "disabled" if named else not get_option(options, "disable_prefill_cuda_graph")
    if problem := _replay_problem(sharding.attn_dp, sharding.all_to_all, prefill_graphs=graphs_on):
        raise InputError(f"rollout.sglang: {problem}")


def replay_problem_of_server(info: dict[str, Any]) -> str | None:
    """Why a running server would report the wrong experts, from its /server_info."""
    all_to_all = None if info["moe_a2a_backend"] == "none" else info["moe_a2a_backend"]
    graphs_on = info["cuda_graph_config"]["prefill"]["backend"] != "disabled"
    return _replay_problem(info["attn_dp_size"], all_to_all, prefill_graphs=graphs_on)


def _replay_problem(attn_dp: int, all_to_all: str | None, *, prefill_graphs: bool) -> str | None:
    """Why such a server would report the wrong experts for a token, without any error."""
    if all_to_all not in _RECORDING_ALL_TO_ALL:
        return f"moe_a2a_backend={all_to_all} reports wrong experts for actor.replay_experts; deepep does not"
    # SGLang then looks for a rank's tokens where a decode graph would have put them.
    if attn_dp > 1 and not all_to_all and prefill_graphs:
        return (
            "with attn_dp_size, CUDA graphs for prefill report wrong experts for actor.replay_experts; "
            "turn them off with disable_prefill_cuda_graph"
        )
    return None


def _stated_capacity(options: dict[str, Any], model: Architecture) -> tuple[int, str]:
    """The tightest of the limits on a prompt with its response, and its name."""
    context, field = model.context
    limits = {f"the model's {field}": context - _RESERVED_TOKENS}
    # SGLang also reads sizes such as `32k`. Those are checked once the engine has started.
    if isinstance(length := options.get("context_length"), int):
        limits["rollout.sglang.context_length"] = length - _RESERVED_TOKENS
    if isinstance(cache := options.get("max_total_tokens"), int):
        limits["rollout.sglang.max_total_tokens"] = cache_capacity(cache, int(options.get("page_size") or 1))
    return min((capacity, name) for name, capacity in limits.items())


def cache_capacity(tokens: int, page_size: int) -> int:
    """The longest request that a cache always takes. It rounds a prompt up to pages, and spares one."""
    return tokens - 2 * page_size


def prompt_limits(config: Config, capacity: int, limited_by: str) -> tuple[dict[str, int], dict[str, int]]:
    """By task: in training, and in a validation that has a cap of its own."""

    def limits(configs: dict[str, Config], key: str) -> dict[str, int]:
        by_task = {}
        for task, own in configs.items():
            with naming_task(task):
                by_task[task] = prompt_limit(own, capacity, limited_by, key)
        return by_task

    return limits(config.task_configs, "rollout.max_new_tokens"), limits(validation_configs(config), CAP_KEY)


def prompt_limit(config: Config, capacity: int, limited_by: str, key: str = "rollout.max_new_tokens") -> int:
    """The longest prompt that is sampled. The engine's own limit must never decide what is truncated."""
    response, prompt = config.rollout.max_new_tokens, config.data.max_prompt_tokens
    if response + (prompt or 1) > capacity:
        raise InputError(_too_long(prompt, response, capacity, limited_by, key))
    # The engine also wants a few tokens to spare after a prompt, however short the response.
    return min(prompt or capacity, capacity - max(response, 5))


def _too_long(prompt: int | None, response: int, capacity: int, limited_by: str, key: str) -> str:
    allows = f"tokens do not fit; {limited_by} allows {capacity} with the prompt"
    if prompt is None:
        return f"{key}: {response} {allows}; lower it by as much as your prompts need"
    room = {"data.max_prompt_tokens": capacity - response, key: capacity - prompt}
    cure = " or ".join(f"{name}={tokens}" for name, tokens in room.items() if tokens > 0)
    problem = f"data.max_prompt_tokens + {key}: {prompt} + {response} {allows}"
    return f"{problem}; {cure} fits" if cure else problem
