"""Keeps secrets out of the copies of a config that are stored or sent."""

import re
from typing import Any

from megarl.config.schema import Config

_SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|credentials?|(api|access|auth|engine|private|secret)[_-]?key)$",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/@\s]*:[^/@\s]+@")


def without_secrets(config: Config) -> Config:
    """The config less the entries of its free-form mappings that look like secrets."""
    public = config.model_copy(deep=True)
    public.cluster.env = _public(config.cluster.env)
    public.rollout.sglang = _public(config.rollout.sglang)
    public.rollout.environment_args = _public(config.rollout.environment_args)
    public.reward.kwargs = _public(config.reward.kwargs)
    for section in (public.rollout, public.actor, public.critic):
        section.env = _public(section.env)
    return public


def _public(entries: dict[str, Any]) -> dict[str, Any]:
    cleaned = {name: _public(value) if isinstance(value, dict) else value for name, value in entries.items()}
    return {
        name: value
        for name, value in cleaned.items()
        if not _SECRET_NAME.search(str(name)) and not _URL_WITH_PASSWORD.search(str(value))
    }
