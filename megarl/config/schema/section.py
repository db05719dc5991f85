"""The base class of every config section, and the types and traits that its keys are declared with.

A key says in its annotation what megarl may do with it:

    max_turns: Annotated[PositiveInt, Resume.ADJUSTABLE, Trait.PER_TASK] = 8

A key that says nothing gets the safe meaning: a resume may not change it, and a task may not set it.
"""

import functools
import glob
import types
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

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

from megarl.errors import InputError, suggest
from megarl.utils.env_references import variable_of


class Resume(Enum):
    """What a run that resumes or forks from a checkpoint may do with a key."""

    FIXED = auto()  # It must keep the checkpoint's value, unless it is a task's own and the run is a fork.
    ADJUSTABLE = auto()  # It may change. That changes what later steps learn, so the run records it.
    FREE = auto()  # It may change, and the run learns the same. Parallelism and timeouts are such keys.

    @classmethod
    def among(cls, traits: Iterable[object]) -> "Resume":
        """Returns the rule that a key declares, or FIXED if it declares none."""
        return next((trait for trait in traits if isinstance(trait, Resume)), cls.FIXED)


class Trait(Enum):
    """What else is special about a key."""

    PER_TASK = auto()  # A task may set its own value.
    PROMPT_TEXT = auto()  # It holds text for the model, so loading looks for typing mistakes in it.
    RESOLVED_BY_WORKERS = auto()  # Its `${oc.env:NAME}` references are read on the workers' own nodes.
    # A mapping whose entries describe the model or the loss. Their names are full of "token" and "key", but
    # hold no secrets, and an export or a resume needs their values.
    NO_SECRETS = auto()
    # For a whole section: checkpoints store what its references stood for, so that a resume notices another
    # model behind the same variable, and an export finds the model without the variable.
    PINS_REFERENCES = auto()


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _absolute(path: str) -> str:
    return path if variable_of(path) else str(Path(path).expanduser().absolute())


def _absolute_if_local(path: str) -> str:
    local = Path(path).expanduser()
    if local.exists():
        return _absolute(path)
    if any(glob.iglob(str(local), recursive=True)):  # noqa: PTH207
        return str(glob.escape(str(Path.cwd())) / local)
    return path


def _absolute_if_file(spec: str) -> str:
    source, _, name = spec.rpartition(":")
    return f"{_absolute(source)}:{name}" if source.endswith(".py") else spec


Text = Annotated[str, Field(min_length=1)]
# Paths become absolute here, because workers on other nodes have other working directories.
LocalPath = Annotated[Text, AfterValidator(_absolute)]
PathOrName = Annotated[Text, AfterValidator(_absolute_if_local)]  # a local path, or a name on the hub
Plugin = Annotated[Text, AfterValidator(_absolute_if_file)]  # a built-in, `module:name` or `file.py:name`
UnitInterval = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
EnvVariables = Annotated[dict[str, str], Resume.FREE, Trait.RESOLVED_BY_WORKERS]
# Keyword arguments for a user's reward function, environment or agent.
PluginArguments = Annotated[dict[str, Any], Resume.ADJUSTABLE, Trait.PER_TASK, Trait.RESOLVED_BY_WORKERS]
OneOrMany = BeforeValidator(_as_list)  # lets a single value stand for a list of one


class Section(BaseModel):
    """A group of config keys. It is frozen: `updated` makes a changed copy.

    Copies share their lists and dicts, so never change those in place.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    def updated(self, changes: Mapping[str, Any], *, mark_as_set: bool = True) -> Self:
        """Returns a copy with these values, by dotted key: `config.updated({"run.steps": 5})`.

        The values are not validated, so a user's input goes through `load_config` instead. The keys then
        count as set by the user (`model_fields_set`), unless `mark_as_set` is off.
        """
        values: dict[str, Any] = {}
        for key, value in changes.items():
            name, _, inner_key = key.partition(".")
            if name not in type(self).model_fields:
                raise InputError(f"{name}: unknown key{suggest(name, type(self).model_fields)}")
            values[name] = _with_value(values.get(name, getattr(self, name)), inner_key, value, mark_as_set)
        if mark_as_set:
            return self.model_copy(update=values)
        copy = self.model_copy()
        vars(copy).update(values)
        return copy

    @classmethod
    @functools.cache
    def kinds(cls, key: str) -> frozenset[Any]:
        """Returns the plain types and choices that a key or its items accept; nothing for an unknown key."""
        field = cls.model_fields.get(key)
        return frozenset(_kinds(field.annotation) if field else ())

    @classmethod
    @functools.cache
    def traits(cls, key: str) -> frozenset[Resume | Trait]:
        """Returns what a key's annotation declares; nothing for an unknown key."""
        metadata = cls.model_fields[key].metadata if key in cls.model_fields else []
        return frozenset(item for item in metadata if isinstance(item, Resume | Trait))

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        """Null gives a key its default, unless the key accepts None. In a typed dict, it removes an entry."""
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
    def _refuse_bools_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would read true as 1."""
        kinds = cls.kinds(str(info.field_name))
        if kinds & {int, float} and bool not in kinds and _holds_a_bool(value):
            raise ValueError("takes a number, not a boolean such as true, yes or off")
        return value


def _with_value(holder: Any, key: str, value: Any, mark_as_set: bool) -> Any:
    """Returns a copy of a section or dict with `value` at the dotted key; for an empty key, `value`."""
    if not key:
        return value
    if isinstance(holder, Section):
        return holder.updated({key: value}, mark_as_set=mark_as_set)
    name, _, inner_key = key.partition(".")
    return holder | {name: _with_value(holder.get(name, {}), inner_key, value, mark_as_set)}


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


def _holds_a_bool(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, bool) for item in items)
