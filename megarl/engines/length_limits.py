"""Works out how long a prompt may be, so that the prompt and a full-length response fit into an engine.

An engine's *capacity* is the most tokens, prompt plus response, that it accepts in one request.
"""

from typing import Any

from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.engines.speculation import verified_tokens
from megarl.errors import InputError
from megarl.models.architecture import Architecture

# A request's prompt and response must be shorter than SGLang's context by this many tokens.
_RESERVED_TOKENS = 2


def configured_capacity(options: dict[str, Any], model: Architecture) -> tuple[int, str]:
    """Returns the capacity that the model and the options allow, and the name of the tightest limit."""
    context, field = model.context
    limits = {f"the model's {field}": context - _RESERVED_TOKENS}
    # SGLang also reads sizes such as `32k`. Those are checked once the engine has started.
    if isinstance(length := options.get("context_length"), int):
        limits["rollout.sglang.context_length"] = length - _RESERVED_TOKENS
    if isinstance(cache := options.get("max_total_tokens"), int):
        limits["rollout.sglang.max_total_tokens"] = cache_capacity(cache, int(options.get("page_size") or 1))
    return min((capacity - verified_tokens(options), name) for name, capacity in limits.items())


def cache_capacity(tokens: int, page_size: int) -> int:
    """Returns the capacity of a KV cache. SGLang rounds a prompt up to pages, and keeps one page spare."""
    return tokens - 2 * page_size


def prompt_limits(config: Config, capacity: int, limited_by: str) -> tuple[dict[str, int], dict[str, int]]:
    """Returns each task's longest prompt in training, and in a validation with its own response limit.

    `limited_by` names the source of `capacity`, for the error that is raised if the lengths do not fit.
    """

    def limits(configs: dict[str, Config], key: str) -> dict[str, int]:
        by_task = {}
        for task, task_config in configs.items():
            with naming_task(task):
                by_task[task] = _prompt_limit(task_config, capacity, limited_by, key)
        return by_task

    training = limits(config.task_configs, "rollout.max_new_tokens")
    return training, limits(config.validation_configs, "validation.max_new_tokens")


def _prompt_limit(config: Config, capacity: int, limited_by: str, key: str) -> int:
    """Returns the longest prompt to sample. A response must never be truncated by the engine's own limit."""
    response, prompt = config.rollout.max_new_tokens, config.data.max_prompt_tokens
    if response + (prompt or 1) > capacity:
        raise InputError(_describe_overflow(prompt, response, capacity, limited_by, key))
    # The engine also wants a few tokens to spare after a prompt, however short the response.
    return min(prompt or capacity, capacity - max(response, 5))


def _describe_overflow(prompt: int | None, response: int, capacity: int, limited_by: str, key: str) -> str:
    allows = f"tokens do not fit; {limited_by} allows {capacity} with the prompt"
    if prompt is None:
        return f"{key}: {response} {allows}; lower it by as much as your prompts need"
    room = {"data.max_prompt_tokens": capacity - response, key: capacity - prompt}
    fixes = " or ".join(f"{name}={tokens}" for name, tokens in room.items() if tokens > 0)
    problem = f"data.max_prompt_tokens + {key}: {prompt} + {response} {allows}"
    return f"{problem}; set {fixes}" if fixes else problem
