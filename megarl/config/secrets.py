"""Keeps secrets out of the copies of a config that are stored or sent."""

import re
from typing import Any

from megarl.config.schema import Config, TaskConfig

# In lower case `answer_key` is no secret, but a variable such as WANDB_KEY is.
_SECRET_NAME = re.compile(
    r"(?i:(^|[_-])(token|secret|password|credentials?|authorization"
    r"|(api|access|auth|engine|private|secret)[_-]?key))$|_KEY$"
)
_URL_WITH_SECRET = re.compile(r"://[^/@\s]*:[^/@\s]+@|://\S*[?&](api[_-]?key|key|(access_)?token)=")
# The mappings that are handed to users' code. A task may have its own.
_ARGUMENTS = (("rollout", "environment_args"), ("rollout", "agent_args"), ("reward", "kwargs"))


def without_secrets(config: Config) -> Config:
    """The config less the entries of its free-form mappings that look like secrets."""
    public = config.model_copy(deep=True)
    public.rollout.sglang = _public(config.rollout.sglang)
    owners: list[Config | TaskConfig] = [public, *public.tasks.values()]
    for owner in owners:
        for name, key in _ARGUMENTS:
            keys = getattr(owner, name)
            if getattr(keys, key):  # else a task would set what it should inherit
                setattr(keys, key, _public(getattr(keys, key)))
    models = (public.actor, public.critic, public.teacher, public.reference)
    for section in (public.cluster, public.rollout, *models):
        section.env = _public(section.env)
    return public


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return [_public(item) for item in value]
    if not isinstance(value, dict):
        return value
    cleaned = {name: _public(entry) for name, entry in value.items()}
    return {
        name: entry
        for name, entry in cleaned.items()
        if not _SECRET_NAME.search(str(name)) and not _URL_WITH_SECRET.search(str(entry))
    }
