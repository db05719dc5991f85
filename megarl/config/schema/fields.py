"""The kinds of value that config keys take, and the base of every section."""

import functools
import types
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic_core.core_schema import ValidationInfo

from megarl.utils.env_references import variable_of


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _absolute(path: str) -> str:
    return path if variable_of(path) else str(Path(path).expanduser().absolute())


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


def _kinds(annotation: Any) -> set[Any]:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kinds(args[0])
    if origin is Literal:
        return {Literal, *args}
    if origin is dict:
        return {dict} | _kinds(args[1])
    inner = {kind for arg in args for kind in _kinds(arg)}
    return inner if origin in (Union, types.UnionType) else {origin or annotation} | inner


def _holds_a_switch(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, bool) for item in items)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @classmethod
    @functools.cache
    def kinds(cls, key: str) -> frozenset[Any]:
        """The plain types and the choices that a key admits, with those of its items. Empty if unknown."""
        field = cls.model_fields.get(key)
        return frozenset(_kinds(field.annotation) if field else ())

    @model_validator(mode="before")
    @classmethod
    def _unset_nulls(cls, values: Any) -> Any:
        """Null gives a key its default, unless None is one of its values, and removes a typed entry."""
        if not isinstance(values, dict):
            return values
        kept = {}
        for key, value in values.items():
            kinds = cls.kinds(key)
            if value is None and kinds and types.NoneType not in kinds:
                continue
            if isinstance(value, dict) and dict in kinds and Any not in kinds:
                value = {name: entry for name, entry in value.items() if entry is not None}
            kept[key] = value
        return kept

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_switches_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would take true for 1."""
        kinds = cls.kinds(str(info.field_name))
        if kinds & {int, float} and bool not in kinds and _holds_a_switch(value):
            raise ValueError("takes a number, not a switch such as true, yes or off")
        return value
