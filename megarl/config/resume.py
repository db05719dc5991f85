"""Which keys may differ between a checkpoint and the run that continues from it."""

from pathlib import Path
from typing import Any

from megarl.config.effects import changed_keys
from megarl.config.schema import Config
from megarl.config.secrets import without_secrets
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
    *(
        f"rollout.{key}"
        for key in ("from_file", "engines", "tp", "urls", "sglang", "env", "sync", "sync_bucket_mb")
    ),
    *(f"{role}.{key}" for role in ("actor", "critic") for key in _LAYOUT.split()),
)
# How a judge is reached, which changes no verdict.
_JUDGE_ACCESS = ("base_url", "api_key_env", "max_concurrency", "retries")


def check_resumable(config: Config, stored: dict[str, Any], checkpoint: Path) -> None:
    config, before = _comparable(config), _comparable(Config.model_validate(stored))
    for key in changed_keys(config, before):
        section, name = key.split(".")
        if key not in MAY_CHANGE and section not in MAY_CHANGE:
            now, then = (getattr(getattr(source, section), name) for source in (config, before))
            raise InputError(
                f"{key}: is {now!r}, but {checkpoint} was trained with {then!r}; "
                "set it back, or choose another run.dir"
            )


def _comparable(config: Config) -> Config:
    copy = without_secrets(config)
    if copy.reward.function == "judge":
        for name in _JUDGE_ACCESS:
            copy.reward.kwargs.pop(name, None)
    return copy
