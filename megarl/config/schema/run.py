"""The section `run`: a run's folder, length and seed."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from megarl.config.schema.section import LocalPath, OneOrMany, Resume, Section, Text


class RunConfig(Section):
    dir: Annotated[LocalPath | None, Resume.FREE] = None
    """The run folder, which every node must be able to reach. If unset, `runs/<recipe name>`."""
    steps: Annotated[PositiveInt, Resume.FREE] = 100
    """The step at which the run ends."""
    epochs: Annotated[PositiveInt | None, Resume.FREE] = None
    """The run's length as a number of passes over `data.train`. `steps` is computed from it."""
    start_from: Annotated[LocalPath | None, Resume.FREE] = None
    """Another run's folder, or one of its checkpoints, to fork. The other run is only read."""
    seed: NonNegativeInt = 0
    """The seed of the data order, the initialisation and the engines. A fork may change it."""
    loggers: Annotated[
        list[Literal["tensorboard", "wandb", "mlflow", "prometheus"]], OneOrMany, Resume.FREE
    ] = []
    """Where metrics are sent, besides `metrics.jsonl`."""
    metrics_host: Annotated[Text, Resume.FREE] = "127.0.0.1"
    """The address on which the `prometheus` logger listens, without TLS or a password."""
    metrics_port: Annotated[int, Field(ge=0, le=65535), Resume.FREE] = 0
    """Its port. With 0 it takes a free one, so that several runs can share a machine."""

    @property
    def steps_are_unresolved(self) -> bool:
        """Whether `steps` still holds its default, which `epochs` replaces once the data are counted."""
        return self.epochs is not None and "steps" not in self.model_fields_set
