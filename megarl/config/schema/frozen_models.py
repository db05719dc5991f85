"""The sections `teacher` and `reference`: frozen models, which only compute log-probs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from megarl.config.schema.model import ModelConfig
from megarl.config.schema.section import Plugin, Trait
from megarl.config.schema.trainer import LayoutConfig
from megarl.errors import InputError


class FrozenModelConfig(LayoutConfig):
    dtype: Literal["bfloat16", "float32"] | None = None
    """The type of its weights and activations. If unset, `model.dtype`."""
    overrides: Annotated[dict[str, Any], Trait.NO_SECRETS] = {}
    """Fields that replace those of its `config.json`. If its path is `model.path`, `model.overrides` apply
    first."""
    family: Plugin | None = None
    """Your own model family for it. If unset and its path is `model.path`, `model.family` applies."""


@dataclass(frozen=True)
class FrozenModel:
    """All settings of a teacher or a reference, in the form that the actor's have."""

    model: ModelConfig
    layout: LayoutConfig

    @classmethod
    def of(cls, role: str, path: str | None, section: FrozenModelConfig, actor: ModelConfig) -> "FrozenModel":
        """Completes a role's section with what it inherits from `actor`, which is the section `model`."""
        inherited = actor if path == actor.path else ModelConfig(dimensions=actor.dimensions)
        settings = {
            "path": path,
            "dtype": section.dtype or actor.dtype,
            "overrides": inherited.overrides | section.overrides,
            "family": section.family or inherited.family,
            "train_vision": False,
            "processor": actor.processor,  # an image must take as many tokens as it has in the actor's rows
        }
        return cls(inherited.updated(settings).in_section(role), section)


@contextmanager
def naming_model(role: str) -> Iterator[None]:
    """Gives an InputError about `model.path` the key that holds this role's path, as `algorithm.teacher`.

    The code that reads a model's files does not know which role they are for.
    """
    try:
        yield
    except InputError as error:
        if error.key != "model.path":
            raise
        raise error.with_key(f"algorithm.{role}") from None
