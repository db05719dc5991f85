"""The settings of the rewards that call a model on a server: `judge` and `reward_model`."""

import os
from collections.abc import Mapping
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from megarl.config import Config
from megarl.config.secrets import without_secrets
from megarl.errors import InputError
from megarl.rewards.settings import RewardSettings
from megarl.utils.env_references import resolve_references, variable_of, with_variables

_DEFAULT_CALLS_PER_ENGINE = 16
_UNSET_KEY = "reward.kwargs.api_key_env: the environment variable that it names is not set"


class ServerSettings(RewardSettings):
    base_url: str
    model: str = Field(min_length=1)
    show_thinking: bool = False
    api_key_env: str | None = None
    max_concurrency: int | None = Field(None, gt=0)
    retries: int = Field(3, ge=0)
    request_timeout: float | None = Field(None, gt=0)

    @classmethod
    def read(cls, reward: str, kwargs: Mapping[str, Any]) -> Self:
        if "api_key" in kwargs:
            raise InputError(
                f"reward.kwargs.api_key: the {reward} reward takes its key from the environment: "
                "name the variable in reward.kwargs.api_key_env"
            )
        return super().read(reward, kwargs)

    def check(self, config: Config) -> None:
        self.jobs_per_engine(config)  # raises if the limit is too low
        variable = self.api_key_env
        given = config.cluster.env.get(variable or "")
        if given and not variable_of(given) and without_secrets(config).cluster.env[str(variable)] == given:
            raise InputError(
                f"cluster.env.{variable}: the server's key would be stored with the config; "
                "give the variable a name that ends in _API_KEY or _TOKEN"
            )
        if self.request_timeout and self.request_timeout >= self.timeout(config):
            raise InputError(
                "reward.kwargs.request_timeout: must be below reward.timeout, which covers all tries"
            )
        # The nodes of an existing cluster have their own variables, which cannot be checked from here.
        if variable and config.cluster.address is None and not (given or os.environ.get(variable)):
            raise InputError(_UNSET_KEY)

    def jobs_per_engine(self, config: Config) -> int:
        """Each engine's graders get an equal share of the run's limit."""
        engines = len(config.rollout.urls) or config.rollout.engines or 1
        if self.max_concurrency is None:
            return _DEFAULT_CALLS_PER_ENGINE
        if self.max_concurrency < engines:
            raise InputError(
                f"reward.kwargs.max_concurrency: must be at least {engines}, one for each engine"
            )
        return self.max_concurrency // engines

    @property
    def is_openai(self) -> bool:
        parts = urlsplit(self.base_url)
        return parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com")

    def read_key(self, environment: Mapping[str, str] = os.environ) -> str:
        """Returns the API key from `api_key_env`. If that is unset, only OpenAI gets OPENAI_API_KEY."""
        if self.api_key_env is None:
            return environment.get("OPENAI_API_KEY", "").strip() if self.is_openai else ""
        if not (key := environment.get(self.api_key_env, "").strip()):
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


class JudgeSettings(ServerSettings):
    rubric: str = Field(pattern=r"\S")
    max_score: float = Field(1, gt=0)
    pass_score: float | None = Field(None, gt=0)
    show_images: bool = True
    request: dict[str, Any] = Field(default_factory=dict)

    def check(self, config: Config) -> None:
        if self.pass_score and self.pass_score > self.max_score:
            raise InputError("reward.kwargs.pass_score: must not exceed reward.kwargs.max_score")
        super().check(config)

    @field_validator("request")
    @classmethod
    def _check_request(cls, request: dict[str, Any]) -> dict[str, Any]:
        if taken := sorted(request.keys() & {"model", "messages", "stream"}):
            raise ValueError(f"cannot set {', '.join(taken)}, which the judge sets itself")
        return request


class RewardModelSettings(ServerSettings):
    label: int | str | None = None
    activation: Literal["identity", "sigmoid", "softmax"] = "identity"

    def check_node(self, config: Config) -> None:
        from megarl.rewards.reward_model import check_server  # which imports transformers and openai

        environment = with_variables(os.environ, config.cluster.env, "cluster.env")
        kwargs = resolve_references(config.reward.kwargs, "reward.kwargs", environment)
        check_server(self.read("reward_model", kwargs), environment, self.timeout(config))
