"""`rollout.sync`: whether a run's engines can be sent only the weights that changed."""

from typing import Any

from megarl.config import Config
from megarl.errors import InputError

DELTA_LOADER = "megarl.sync.loader.load_delta"
# SGLang's options that rule a delta out when they are set.
_OBSTACLES = {
    **dict.fromkeys(("quantization", "torchao_config"), "the engine does not keep the bits that it is sent"),
    "speculative_algorithm": "the draft model would wait for a delta of its own",
    "cpu_offload_gb": "the engine moves its weights about",
    **dict.fromkeys(("enable_eplb", "ep_num_redundant_experts"), "the engine moves and copies its experts"),
}


def sync_mode(config: Config) -> str:
    """`rollout.sync`, or `full` where `auto` comes to that. Refuses a `delta` that cannot work."""
    mode, obstacle = config.rollout.sync, _obstacle_in_config(config)
    if mode == "delta" and obstacle:
        raise InputError(f"rollout.sync: delta cannot work: {obstacle}")
    # In float32 a step changes nearly every weight.
    if mode == "auto" and (obstacle or config.model.dtype == "float32"):
        return "full"
    return mode


def obstacle_in_server(info: dict[str, Any]) -> str | None:
    """Why a running server cannot take a delta, from its /server_info."""
    if DELTA_LOADER not in (info.get("custom_weight_loader") or []):
        return f"it was not started with --custom-weight-loader {DELTA_LOADER}"
    return _obstacle_in_options(info)


def _obstacle_in_config(config: Config) -> str | None:
    if config.cluster.colocate:
        return "under cluster.colocate, the engines drop their weights while the actor trains"
    if config.rollout.quantization != "none":
        return "under rollout.quantization, a change to one weight can rescale its whole block"
    options = config.rollout.sglang_options
    if options.get("startup_weight_load_mode") not in (None, "serial"):
        return "under its option startup_weight_load_mode, SGLang takes no custom loader"
    return _obstacle_in_options(options)


def _obstacle_in_options(options: dict[str, Any]) -> str | None:
    for name, effect in _OBSTACLES.items():
        # SGLang takes the start of an option's name for the whole.
        if any(value and name.startswith(key) for key, value in options.items()):
            return f"under SGLang's option {name}, {effect}"
    return None
