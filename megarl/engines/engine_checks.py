"""Refuses, before anything is launched, a config whose engines would fail or give wrong results."""

from typing import Any

from megarl.cluster.role_variables import check_role_variables
from megarl.config import Config
from megarl.engines.length_limits import configured_capacity, prompt_limits
from megarl.engines.options import check_options, get_option
from megarl.engines.server_args import loading_option, server_options
from megarl.engines.sharding import Sharding, check_sharding
from megarl.engines.speculation import check_speculation
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.role_architecture import engine_architecture

# Routing replay (`actor.replay_experts`) needs the experts that the engine chose for each token. These MoE
# backends choose them inside one kernel, and so record none.
_OPAQUE_MOE_BACKENDS = ("flashinfer_trtllm", "experimental_sgl_trtllm", "flashinfer_mxfp4", "triton_kernel")
# Under any other all-to-all backend, a rank reports the experts of the wrong tokens.
_REPLAY_A2A_BACKENDS = (None, "deepep", "deepep_v2")


def check_engine(config: Config, model: Architecture, *, train: bool = True) -> None:
    """Refuses engines that would not start, or cannot hold a prompt with its response."""
    check_options(config)
    check_role_variables(config)
    check_sharding(config, engine_architecture(config, model))
    check_speculation(config)
    formats_differ = model.quantization or config.rollout.quantization != "none"
    if train and formats_differ and (option := loading_option(config)):
        raise InputError(
            f"rollout.sglang.{option}: the engines would read the model's files, "
            "whose weights are not in the format that the actor sends; leave this option unset"
        )
    options = server_options(config, on_gpu=True)
    if config.actor.replay_experts:
        _check_replay(options, Sharding.of(config))
    prompt_limits(config, *configured_capacity(options, model))


def _check_replay(options: dict[str, Any], sharding: Sharding) -> None:
    if (backend := get_option(options, "moe_runner_backend")) in _OPAQUE_MOE_BACKENDS:
        raise InputError(
            f"rollout.sglang.moe_runner_backend: {backend} records no experts for actor.replay_experts; "
            "use triton or flashinfer_trtllm_routed"
        )
    prefill_graphs = _has_prefill_graphs(options)
    if problem := _replay_problem(sharding.attn_dp, sharding.all_to_all, prefill_graphs=prefill_graphs):
        raise InputError(f"rollout.sglang: {problem}")


def _has_prefill_graphs(options: dict[str, Any]) -> bool:
    """Returns whether these options leave CUDA graphs for prefill on. SGLang has three ways to set that."""
    backend = get_option(options, "cuda_graph_backend_prefill")
    graph_config = options.get("cuda_graph_config")
    if not backend and isinstance(graph_config, dict):
        backend = graph_config.get("prefill", {}).get("backend")
    if backend:
        return backend != "disabled"
    return not get_option(options, "disable_prefill_cuda_graph")


def replay_problem_of_server(info: dict[str, Any]) -> str | None:
    """Returns why a running server would report wrong experts, judging by its /server_info, or None."""
    all_to_all = None if info["moe_a2a_backend"] == "none" else info["moe_a2a_backend"]
    graphs_on = info["cuda_graph_config"]["prefill"]["backend"] != "disabled"
    return _replay_problem(info["attn_dp_size"], all_to_all, prefill_graphs=graphs_on)


def _replay_problem(attn_dp: int, all_to_all: str | None, *, prefill_graphs: bool) -> str | None:
    """Returns why such a server would silently report wrong experts for a token, or None."""
    if all_to_all not in _REPLAY_A2A_BACKENDS:
        return f"moe_a2a_backend={all_to_all} reports wrong experts for actor.replay_experts; use deepep"
    # In this case SGLang reads a rank's experts from the positions that a decode graph would have used.
    if attn_dp > 1 and not all_to_all and prefill_graphs:
        return (
            "with attn_dp_size, CUDA graphs for prefill report wrong experts for actor.replay_experts; "
            "turn them off with disable_prefill_cuda_graph"
        )
    return None
