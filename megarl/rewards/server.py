"""The client for the server of a `judge` or a `reward_model`: its key, its retries and its errors."""

import os
from collections.abc import Mapping
from typing import Any

import openai

from megarl.rewards.score import GradingError, cut_middle
from megarl.rewards.server_settings import ServerSettings

_MAX_QUOTED_CHARACTERS = 200


class RewardServer:
    def __init__(
        self, name: str, url: str, settings: ServerSettings, environment: Mapping[str, str] = os.environ
    ) -> None:
        """`name`, such as "the judge", is for errors. The key is read from `environment`."""
        self._description = f"{name} at {url}"
        self._key = settings.read_key(environment)
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client requires a key even if the server does not
            max_retries=settings.retries,
            timeout=settings.request_timeout,
        )
        if not settings.is_openai:  # the client reads these from variables that are meant for OpenAI
            self._client.organization = self._client.project = None

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        """Returns the reply's JSON, unchecked. Raises GradingError once the retries are used up."""
        try:
            return await self._client.post(path, body=body, cast_to=object)
        except (openai.OpenAIError, ValueError) as error:
            if isinstance(error, openai.AuthenticationError) and not self._key:
                raise self.error("wants a key", "name its variable in reward.kwargs.api_key_env") from None
            cause = f" ({error.__cause__})" if str(error.__cause__ or "") else ""
            raise self.error("failed", f"{type(error).__name__}: {error}{cause}") from None

    async def close(self) -> None:
        await self._client.close()

    def error(self, problem: str, detail: str) -> GradingError:
        line = cut_middle(" ".join(self.without_key(detail).split()), _MAX_QUOTED_CHARACTERS)
        return GradingError(f"{self._description} {problem}: {line}")

    def without_key(self, text: str) -> str:
        """Hides the API key. Servers echo a key that they reject, and errors and replies are stored."""
        return text.replace(self._key, "[key]") if self._key else text
