"""Sources: where the loop's batches come from. Each reads its own data, and starts its own workers.

- `live.py`: rollouts that the engines sample with the actor's weights. This is the usual one.
- `supervised.py`: a data set's own answers.
- `recorded.py`: a rollout file, which is trained on again at every step.
"""

from collections.abc import Iterable

from megarl.algorithms import load_objective
from megarl.config import Config
from megarl.controller.sources.live import LiveSource
from megarl.controller.sources.prompt_files import PromptFileSource
from megarl.controller.sources.recorded import RecordedSource
from megarl.controller.sources.source import Inputs, ModelInfo, Source
from megarl.controller.sources.supervised import SupervisedSource

__all__ = ["Inputs", "ModelInfo", "Source", "choose_prompt_source", "choose_source", "resolve_lengths"]


def choose_source(config: Config) -> type[Source]:
    if config.rollout.from_file:
        return RecordedSource
    return choose_prompt_source(config)


def choose_prompt_source(config: Config) -> type[PromptFileSource]:
    return LiveSource if load_objective(config).samples_responses else SupervisedSource


def resolve_lengths(configs: Iterable[Config]) -> list[Config]:
    """Returns the configs with `run.epochs` turned into `run.steps`. Data that they share are read once."""
    prompt_counts: dict[str, int] = {}
    resolved = []
    for config in configs:
        steps_per_epoch = None
        if config.run.epochs:
            steps_per_epoch = choose_source(config).count_steps_per_epoch(config, prompt_counts)
        resolved.append(config.with_epochs_resolved(steps_per_epoch) if steps_per_epoch else config)
    return resolved
