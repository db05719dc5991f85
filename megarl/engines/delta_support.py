"""Decides whether a run's engines can take a delta sync, which sends only the weights that have changed."""

from typing import Any

from megarl.config import Config
from megarl.errors import InputError

DELTA_LOADER = "megarl.sync.loader.load_delta"
# SGLang's options that rule a delta out when they are set.
_OBSTACLES = {
    **dict.fromkeys(("quantization", "torchao_config"), "the engine quantises the weights that it is sent"),
    "speculative_algorithm": "the draft model would wait for a delta of its own",
    "cpu_offload_gb": "the engine moves its weights between GPU and host",
    **dict.fromkeys(("enable_eplb", "ep_num_redundant_experts"), "the engine moves and copies its experts"),
}


def sync_mode(config: Config) -> str:
    """Returns `rollout.sync`, but `full` in place of `auto` if deltas cannot work or would save nothing."""
    mode = config.rollout.sync
    obstacle = _obstacle_in_config(config)
    if mode == "delta" and obstacle:
        raise InputError(f"rollout.sync: delta cannot work: {obstacle}; set rollout.sync=full")
    # In float32 a step changes nearly every weight.
    if mode == "auto" and (obstacle or config.model.dtype == "float32"):
        return "full"
    return mode


def obstacle_in_server(info: dict[str, Any]) -> str | None:
    """Returns why a running server cannot take a delta, judging by its /server_info, or None."""
    if DELTA_LOADER not in (info.get("custom_weight_loader") or []):
        return f"it was not started with --custom-weight-loader {DELTA_LOADER}"
    return _obstacle_in_options(info)


def _obstacle_in_config(config: Config) -> str | None:
    if config.cluster.colocate:
        return "under cluster.colocate, the engines drop their weights while the actor trains"
    if config.rollout.quantization != "none":
        return "under rollout.quantization, a change to one weight can rescale its whole block"
    if config.rollout.speculation != "none":
        return f"under rollout.speculation, {_OBSTACLES['speculative_algorithm']}"
    options = config.rollout.sglang_options
    if options.get("startup_weight_load_mode") not in (None, "serial"):
        return "under its option startup_weight_load_mode, SGLang takes no custom loader"
    return _obstacle_in_options(options)


def _obstacle_in_options(options: dict[str, Any]) -> str | None:
    for name, effect in _OBSTACLES.items():
        # SGLang accepts abbreviated option names.
        if any(value and name.startswith(key) for key, value in options.items()):
            return f"under SGLang's option {name}, {effect}"
    return None
