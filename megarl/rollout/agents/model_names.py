"""Decides by a request's model name whether its turn trains. The policy answers to every name."""

from megarl.rollout.agents.api_error import APIError
from megarl.rollout.context import RolloutContext


class ModelNames:
    """One episode's names. Without this check, a judge's or a title writer's turns would train too."""

    def __init__(self, context: RolloutContext) -> None:
        self._context = context
        self._listed = context.config.rollout.agent_models
        # Unless a name is listed to train, the first that is not listed does.
        self._trained = next((name for name, role in self._listed.items() if role == "train"), None)
        # Set once a second name is refused after an unlisted one. Which of the two was the policy is then
        # unknown, so the episode must fail even if the agent goes on.
        self.ambiguity = ""

    def is_served(self, name: str) -> bool:
        return self._listed.get(name) == "serve"

    def check(self, name: str) -> None:
        """Raises APIError for a second name that `rollout.agent_models` does not list."""
        if name in self._listed:
            return
        if self._trained is None:
            self._trained = name
        if name != self._trained:
            message = (
                f"the agent asks for the model {name!r:.100} besides {self._trained!r:.100}; say in "
                "rollout.agent_models whether each is to train or only to be served, as in {NAME: serve}"
            )
            if self._trained not in self._listed:
                self.ambiguity = message
            self._context.warn_once("models", f"{message}. Such requests are refused")
            raise APIError(message, "model_not_found", "model")
