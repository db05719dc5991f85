"""The keys of a model that only scores: the sections `teacher` and `reference`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from megarl.config.schema.fields import Plugin
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import FrozenModel, LayoutConfig
from megarl.errors import InputError


class FrozenConfig(LayoutConfig):
    dtype: Literal["bfloat16", "float32"] | None = None
    """Of its weights and activations. If unset, `model.dtype`."""
    overrides: dict[str, Any] = {}
    """Fields that replace those of its `config.json`, over `model.overrides` if it is that model."""
    family: Plugin | None = None
    """As `model.family`, which it takes if it is that model."""

    def at(self, path: str | None, student: ModelConfig) -> FrozenModel:
        """The model at `path`, with these settings."""
        base = student if path == student.path else ModelConfig(dimensions=student.dimensions)
        settings = {
            "path": path,
            "dtype": self.dtype or student.dtype,
            "overrides": base.overrides | self.overrides,
            "family": self.family or base.family,
        }
        return FrozenModel(base.model_copy(update=settings), self)


@contextmanager
def naming_model(role: str) -> Iterator[None]:
    """Gives a refusal this role's keys. The code that reads a model's files speaks of `model`."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("model.path", f"algorithm.{role}")
        raise InputError(re.sub(r"\bmodel\.(overrides|family)\b", rf"{role}.\1", message)) from None
