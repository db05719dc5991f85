"""SGLang's options for `rollout.speculation=mtp`, and the settings under which drafts would bias samples.

The MTP layer drafts a few tokens, and the policy verifies them all in one pass. A draft is accepted only as
often as the policy would have sampled it, so speculation changes the time that sampling takes and no more.
"""

from typing import Any

from megarl.config import Config
from megarl.engines.options import get_option
from megarl.engines.sharding import Sharding
from megarl.errors import InputError

_STEPS = 3  # the tokens that are drafted for one verification
_MOST_ADAPTIVE_STEPS = 7  # SGLang's adaptive mode drafts up to this many, and none from 64 requests on
# Under speculation, SGLang would run only 48 requests at once. The first is its usual limit. The second is
# for an engine that drafts at any batch size, and so holds several rows of logits for each request.
_RUNNING_REQUESTS = 2048
_RUNNING_REQUESTS_IF_FIXED = 256

_THRESHOLDS = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")
_SIMULATION_VARIABLE = "SGLANG_SIMULATE_ACC_LEN"
_FROM_THE_ACTOR = "the engines draft with the MTP layer that the actor sends"
_REFUSED_OPTIONS = {
    "speculative_algorithm": "follows from rollout.speculation",
    "speculative_num_draft_tokens": "follows from rollout.sglang.speculative_num_steps",
    "speculative_eagle_topk": "rollout.speculation drafts a chain of tokens, and not a tree",
    "speculative_token_map": "the draft would get a copy of the head, which no weight sync reaches",
    "speculative_draft_model_path": _FROM_THE_ACTOR,
    "speculative_draft_model_quantization": _FROM_THE_ACTOR,
    "speculative_draft_load_format": _FROM_THE_ACTOR,
    "enable_multi_layer_eagle": _FROM_THE_ACTOR,
}


def speculation_options(config: Config) -> dict[str, Any]:
    if config.rollout.speculation == "none":
        return {}
    steps = int(get_option(config.rollout.sglang_options, "speculative_num_steps") or _STEPS)
    adaptive = drafts_adaptively(config)
    running = _RUNNING_REQUESTS if adaptive else _RUNNING_REQUESTS_IF_FIXED
    return {
        "speculative_algorithm": "NEXTN",
        "speculative_eagle_topk": 1,
        "speculative_num_steps": steps,
        "speculative_num_draft_tokens": steps + 1,  # with the last token that was sampled
        "speculative_adaptive": adaptive,
        "max_running_requests": running * Sharding.of(config).attn_dp,
    }


def drafts_adaptively(config: Config) -> bool:
    """Returns whether engines draft only while few requests run. SGLang cannot under DP attention."""
    options = config.rollout.sglang_options
    has_fixed_steps = get_option(options, "speculative_num_steps") is not None
    return options.get("speculative_adaptive", not has_fixed_steps) and Sharding.of(config).attn_dp == 1


def verified_tokens(options: dict[str, Any]) -> int:
    """Returns the most tokens of a request that one verification takes, or 0 without speculation.

    `options` are a server's, or its /server_info. SGLang keeps that much of a request's context free.
    """
    if not options.get("speculative_algorithm"):
        return 0
    tokens = int(options.get("speculative_num_draft_tokens") or 0)
    return max(tokens, _MOST_ADAPTIVE_STEPS + 1) if options.get("speculative_adaptive") else tokens


def check_speculation(config: Config) -> None:
    """Refuses the settings under which `rollout.speculation` would not sample as plain decoding does."""
    if config.rollout.speculation == "none":
        return
    options = config.rollout.sglang_options
    for name, reason in _REFUSED_OPTIONS.items():
        if get_option(options, name):
            raise InputError(f"rollout.sglang.{name}: {reason}; remove this option")
    if problem := _threshold_problem(options):
        raise InputError(f"rollout.sglang.{problem}; remove this option")
    for section, env in (("rollout", config.rollout.env), ("cluster", config.cluster.env)):
        if _SIMULATION_VARIABLE in env:
            raise InputError(
                f"{section}.env.{_SIMULATION_VARIABLE}: SGLang would accept drafts without verifying them"
            )
    top_ps = [config.rollout.top_p, *(task.validation.top_p or 1 for task in config.task_configs.values())]
    if config.rollout.top_k and min(top_ps) < 1:
        raise InputError(
            "rollout.top_k: when it verifies drafts, SGLang applies top_p to what top_k has left, and so "
            "samples from fewer tokens than otherwise; under rollout.speculation, set only one of the two"
        )


def speculation_problem_of_server(info: dict[str, Any]) -> str | None:
    """Returns why a running server cannot serve `rollout.speculation`, judging by its /server_info."""
    if info["speculative_algorithm"] not in ("NEXTN", "EAGLE") or info["speculative_eagle_topk"] != 1:
        return "it needs --speculative-algorithm NEXTN and --speculative-eagle-topk 1"
    return _threshold_problem(info)


def _threshold_problem(options: dict[str, Any]) -> str | None:
    for name in _THRESHOLDS:
        if (value := get_option(options, name)) not in (None, 1):
            return f"{name}: at {value}, drafts are accepted more often than the policy would sample them"
    return None
