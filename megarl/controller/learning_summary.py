"""States the settings that decide what a run learns, so that none is inherited from a recipe unseen."""

import json
from collections.abc import Iterator

from megarl.algorithms import load_objective
from megarl.algorithms.roles import uses_engines
from megarl.config import Config
from megarl.config.schema.mask import rule_name
from megarl.utils.credentials import redact

_SHOWN_CHARACTERS = 200  # of a system prompt or a suffix


def describe_learning(config: Config) -> list[str]:
    """Returns the lines that `plan` prints, and that `train` starts with."""
    objective = load_objective(config)
    parts = {}
    for task in config.task_weights:
        of_task = f" of {task}" if task else ""
        if not config.rollout.from_file:
            parts[f"prompts{of_task}"] = _prompts(config.for_task(task))
        if uses_engines(config):
            parts[f"responses{of_task}"] = _responses(config.for_task(task))
    parts["loss"] = objective.describe_loss()
    if objective.samples_responses:
        parts["masks"] = _masks(config)
    return [redact(f"{heading}: {'; '.join(phrases)}") for heading, phrases in parts.items()]


def _prompts(config: Config) -> Iterator[str]:
    data = config.data
    yield f"suffix {_quoted(data.prompt_suffix)}" if data.prompt_suffix else "no suffix"
    if data.system_prompt:
        yield f"system prompt {_quoted(data.system_prompt)}"
    if not data.chat_template:
        yield "no chat template"
    if data.max_prompt_tokens:
        yield f"masked over {data.max_prompt_tokens:,} tokens"
    if data.sampler and uses_engines(config):
        yield f"chosen by {data.sampler}"
    if data.retire_above and uses_engines(config):
        yield f"retired at a pass rate of {data.retire_above:g}"


def _responses(config: Config) -> Iterator[str]:
    rollout, reward = config.rollout, config.reward
    yield f"{rollout.samples_per_prompt} a prompt, at temperature {rollout.temperature:g}"
    yield f"up to {rollout.max_new_tokens:,} tokens"
    if rollout.has_turns:
        yield f"up to {rollout.max_turns} turns with {rollout.agent or rollout.environment}"
    if reward.function:
        yield f"reward {reward.function}"
    elif not rollout.has_turns:
        yield "no reward"
    if reward.overlong_buffer:
        yield f"soft penalty {reward.overlong_penalty:g} over the last {reward.overlong_buffer:,} tokens"


def _masks(config: Config) -> Iterator[str]:
    mask = config.mask
    if not mask.overlong_filtering:
        yield "no overlong filtering"
    else:
        yield "overlong filtering, except of loops" if mask.train_on_loops else "overlong filtering"
    if mask.turn_limit_filtering:
        yield "turn limit filtering"
    yield "mask_sample is obeyed" if mask.env_flags else "mask_sample is ignored"
    if mask.max_logprob_gap:
        yield f"log-prob gaps over {mask.max_logprob_gap:g}"
    yield from (f"the rule {rule_name(spec)}" for spec in mask.rules)
    yield f"masked samples in the baseline: {', '.join(mask.keep_in_baseline) or 'none'}"


def _quoted(text: str) -> str:
    shortened = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} ..."
    return json.dumps(shortened, ensure_ascii=False)
