"""The kinds of value that config keys take, and the base of every section."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _listed(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _absolute_if_local(path: str) -> str:
    return _absolute(path) if Path(path).expanduser().exists() else path


def _absolute_if_file(spec: str) -> str:
    source, _, name = spec.rpartition(":")
    return f"{_absolute(source)}:{name}" if source.endswith(".py") else spec


# Paths become absolute here, because workers on other nodes have other working directories.
Text = Annotated[str, Field(min_length=1)]
LocalPath = Annotated[Text, AfterValidator(_absolute)]
PathOrName = Annotated[Text, AfterValidator(_absolute_if_local)]
Plugin = Annotated[Text, AfterValidator(_absolute_if_file)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
OneOrMany = BeforeValidator(_listed)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )
