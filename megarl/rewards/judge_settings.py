"""The `judge` reward's settings, which are its `reward.kwargs`."""

import os
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from megarl.config import Config
from megarl.config.secrets import without_secrets
from megarl.errors import InputError, suggest
from megarl.utils.env_references import variable_of

_DEFAULT_CALLS_PER_ENGINE = 16
_UNSET_KEY = "reward.kwargs.api_key_env: the environment variable that it names is not set"


class JudgeSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    base_url: str
    model: str = Field(min_length=1)
    rubric: str = Field(pattern=r"\S")
    max_score: float = Field(1, gt=0)
    pass_score: float | None = Field(None, gt=0)
    show_thinking: bool = False
    api_key_env: str | None = None
    max_concurrency: int | None = Field(None, gt=0)
    retries: int = Field(3, ge=0)
    request_timeout: float | None = Field(None, gt=0)
    request: dict[str, Any] = {}

    @property
    def is_openai(self) -> bool:
        parts = urlsplit(self.base_url)
        return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")

    def read_key(self) -> str:
        """Returns the API key from `api_key_env`. If that is unset, only OpenAI gets OPENAI_API_KEY."""
        if self.api_key_env is None:
            return os.environ.get("OPENAI_API_KEY", "").strip() if self.is_openai else ""
        if not (key := os.environ.get(self.api_key_env, "").strip()):
            raise InputError(_UNSET_KEY)
        return key

    @field_validator("base_url")
    @classmethod
    def _check_base_url(cls, url: str) -> str:
        if variable_of(url):  # each grader checks the variable's value on its own node
            return url
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must be an address such as http://localhost:8000/v1")
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no user, password or query; the key comes from the environment")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _check_api_key_env(cls, name: str) -> str:
        if not name.isidentifier():
            raise ValueError("must be the name of an environment variable, not the key")
        return name

    @field_validator("request")
    @classmethod
    def _check_request(cls, request: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(request.keys() & {"model", "messages", "stream"}):
            raise ValueError(f"cannot set {', '.join(taken)}, which the judge sets itself")
        return request


def read_settings(kwargs: dict[str, Any]) -> JudgeSettings:
    """Validates `reward.kwargs`. No error quotes a value, which could be a misplaced API key."""
    if "api_key" in kwargs:
        raise InputError(
            "reward.kwargs.api_key: the judge takes its key from the environment: "
            "name the variable in reward.kwargs.api_key_env"
        )
    known = JudgeSettings.model_fields
    if unknown := [name for name in kwargs if name not in known]:
        hint = suggest(unknown[0], known) or f"; it has {', '.join(known)}"
        raise InputError(f"reward.kwargs: the judge has no setting {', '.join(unknown)}{hint}")
    try:
        settings = JudgeSettings(**{name: value for name, value in kwargs.items() if value is not None})
    except ValidationError as error:
        raise InputError("; ".join(_describe(detail) for detail in error.errors())) from None
    if settings.pass_score and settings.pass_score > settings.max_score:
        raise InputError("reward.kwargs.pass_score: must not exceed reward.kwargs.max_score")
    return settings


def check_judge(config: Config) -> None:
    """Checks the settings against the rest of the config, without calling the server."""
    settings = read_settings(config.reward.kwargs)
    calls_per_engine(config)  # raises if the limit is too low
    variable = settings.api_key_env
    given = config.cluster.env.get(variable or "")
    if given and not variable_of(given) and without_secrets(config).cluster.env[str(variable)] == given:
        raise InputError(
            f"cluster.env.{variable}: the judge's key would be stored with the config; "
            "give the variable a name that ends in _API_KEY or _TOKEN"
        )
    if settings.request_timeout and settings.request_timeout >= config.reward.grading_timeout:
        raise InputError(
            "reward.kwargs.request_timeout: must be below reward.timeout, which covers all tries"
        )
    # The nodes of an existing cluster have their own variables, which cannot be checked from here.
    if variable and config.cluster.address is None and not (given or os.environ.get(variable)):
        raise InputError(_UNSET_KEY)


def calls_per_engine(config: Config) -> int:
    """Returns how many calls one engine's graders may make at once: an equal share of the run's limit."""
    limit = read_settings(config.reward.kwargs).max_concurrency
    engines = len(config.rollout.urls) or config.rollout.engines or 1
    if limit is None:
        return _DEFAULT_CALLS_PER_ENGINE
    if limit < engines:
        raise InputError(f"reward.kwargs.max_concurrency: must be at least {engines}, one for each engine")
    return limit // engines


def _describe(detail: Any) -> str:
    problem = "the judge needs it" if detail["type"] == "missing" else detail["msg"]
    return f"reward.kwargs.{detail['loc'][0]}: {problem.removeprefix('Value error, ')}"
