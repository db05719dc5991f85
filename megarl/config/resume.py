"""Which keys may differ between a checkpoint and the run that continues from it."""

from pathlib import Path
from typing import Any

from megarl.config.effects import changed_keys, settings_of
from megarl.config.schema import Config
from megarl.config.secrets import without_secrets
from megarl.config.tasks import split_task_key
from megarl.errors import InputError

# How the work is laid out, which changes no result beyond rounding.
_LAYOUT = (
    "tp pp vpp cp ep etp dp sequence_parallel first_stage_layers last_stage_layers max_tokens_per_microbatch "
    "share_prompts recompute recompute_layers optimizer_offload cpu_adam overlap_grad_reduce "
    "overlap_param_gather deep_ep transformer_engine env"
)
# Whole sections, or single keys. The files may move: their contents are checked instead.
MAY_CHANGE = (
    *["checkpoint", "cluster", "validation", "model.dimensions", "actor.stream_update"],
    *(f"run.{key}" for key in ("dir", "steps", "epochs", "loggers")),
    *(f"data.{key}" for key in ("train", "validation", "max_row_bytes")),
    *(f"reward.{key}" for key in ("timeout", "workers", "max_error_fraction")),
    *(f"rollout.{key}" for key in ("from_file", "engines", "tp", "urls", "sglang", "env")),
    *(f"rollout.{key}" for key in ("sync", "sync_bucket_mb", "quantization")),
    *(f"rollout.{key}" for key in ("agent_host", "max_episodes", "isolate")),
    *(f"{role}.{key}" for role in ("actor", "critic") for key in _LAYOUT.split()),
)
# How a judge is reached, which changes no verdict.
_JUDGE_ACCESS = ("base_url", "api_key_env", "max_concurrency", "retries")


def check_resumable(config: Config, stored: dict[str, Any], checkpoint: Path) -> None:
    config, before = _comparable(config), _comparable(Config.model_validate(stored))
    now, then = (settings_of(source, inherited=True) for source in (config, before))
    refused = [
        f"{key}: is {now[key]!r}, but {checkpoint} was trained with {then[key]!r}"
        for key in changed_keys(config, before)
        if not _may_change(split_task_key(key)[1])
    ]
    if refused:
        cure = f"set {'them' if len(refused) > 1 else 'it'} back, or choose another run.dir"
        raise InputError("; ".join([*refused, cure]))


def _may_change(key: str) -> bool:
    return key in MAY_CHANGE or key.partition(".")[0] in MAY_CHANGE


def _comparable(config: Config) -> Config:
    copy = without_secrets(config)
    for own in (copy, *copy.task_configs.values()):  # they hold the copy's own mappings
        if own.reward.function == "judge":
            for name in _JUDGE_ACCESS:
                own.reward.kwargs.pop(name, None)
    return copy
