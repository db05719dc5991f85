"""The settings under which validation samples."""

from megarl.config.schema import Config

CAP_KEY = "validation.max_new_tokens"


def validation_configs(config: Config) -> dict[str, Config]:
    """For each task that is validated at another cap than it trains at, its config with that cap."""
    cap = config.validation.max_new_tokens
    return {
        task: own.model_copy(update={"rollout": own.rollout.model_copy(update={"max_new_tokens": cap})})
        for task, own in config.task_configs.items()
        if own.data.validation and cap not in (None, own.rollout.max_new_tokens)
    }
