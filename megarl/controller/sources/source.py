"""What a source must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Protocol, Self

from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.startup import Startup
from megarl.controller.timing import Timer
from megarl.data import Position, Prompt
from megarl.models.architecture import Architecture
from megarl.runs.resuming import StartPoint
from megarl.runs.run_folder import RunFolder
from megarl.sync.weight_sync import WeightSync


@dataclass(frozen=True)
class ModelInfo:
    """What the controller knows of the actor's model. It never reads the weights."""

    files: Path  # the folder with the config and the tokenizer
    architecture: Architecture
    frozen_context: int | None = None  # the most tokens that both the teacher and the reference can read


@dataclass(frozen=True)
class SourceData:
    """What a source has read, before any worker starts. It is kept across restarts."""

    fingerprint: str | dict[str, str]  # a hash of the training data, so that a resume can notice a change
    steps_per_epoch: Fraction
    train: Mapping[str, Sequence[Prompt]] = field(default_factory=dict)  # by task
    validation: Sequence[Prompt] = ()
    recorded: Batch | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Inputs:
    config: Config  # with the settings that depend on the model, the data or the checkpoint resolved
    model: ModelInfo
    data: SourceData


class Validator(Protocol):
    def validate(self, step: int) -> dict[str, float]: ...


class Source(ABC):
    positions: dict[str, Position]  # how far each task's prompts have been used; checkpoints store this
    sampling_metrics: dict[str, float]  # of the last batch, once all of it has been generated
    validator: Validator | None = None
    weight_sync: WeightSync | None = None  # None if it has no engines

    @classmethod
    @abstractmethod
    def read_data(cls, config: Config, model: ModelInfo) -> SourceData:
        """Raises an InputError for any data or setting that it could not train with."""

    @classmethod
    @abstractmethod
    def describe_data(cls, config: Config) -> tuple[Config, list[str]]:
        """For `megarl plan`: checks the data that are on this machine, and downloads nothing.

        Returns the config, with `run.epochs` resolved if the prompts could be counted, and lines to print.
        """

    @classmethod
    @abstractmethod
    def count_steps_per_epoch(cls, config: Config, prompt_counts: dict[str, int]) -> Fraction | None:
        """None if there are no data. `prompt_counts` remembers the sizes of files across calls."""

    @classmethod
    @abstractmethod
    def start(cls, startup: Startup, inputs: Inputs, folder: RunFolder, start: StartPoint) -> Self:
        """Starts its own workers, and has `startup` start the token worker and the trainers beside them."""

    @abstractmethod
    def generate(
        self, step: int, weight_version: int, timer: Timer, *, whole: bool
    ) -> Iterator[tuple[Batch, bool]]:
        """Yields the step's batch, whole or in parts as its groups finish, each with whether it is last."""

    def finish_step(self, batch: Batch) -> None:  # noqa: B027 (optional to override)
        """Gets the masked batch once the models have trained on it."""

    def performance_metrics(self, step_seconds: float) -> dict[str, float]:
        """Called once the step has ended."""
        return {}
