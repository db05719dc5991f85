"""Reads a recipe, the recipes that it extends, and key=value overrides."""

import logging
import types
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megarl.config.env_variables import record_references, resolve_own
from megarl.config.epochs import drop_inherited_length, steps_are_open
from megarl.config.keys import describe, is_section, kinds_of, may_hold_secrets, refuse_flags
from megarl.config.migrations import removed_key_problems, without_removed_keys
from megarl.config.run_location import STORED_IN, locate
from megarl.config.schema import Config
from megarl.config.secrets import hide_in_messages, refuse_placeholders, without_secrets
from megarl.config.syntax import (
    BadYaml,
    is_stored_config,
    means_unset,
    read_yaml,
    spelt_line_break,
    write_yaml,
)
from megarl.config.texts import texts_in
from megarl.config.unused_keys import warn_of_unused_keys
from megarl.errors import InputError, suggest
from megarl.utils.env_references import key_of, variable_of

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent.parent
# A wheel holds the recipes inside the package, a checkout beside it.
_RECIPE_FOLDERS = (_PACKAGE / "recipes", _PACKAGE.parent / "recipes")

log = logging.getLogger(__name__)


def load_config(recipe: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """The config of a recipe (a file, or a shipped one's name such as `cpu/demo`) after the overrides."""
    config = build_config(read_tree(recipe, overrides))
    warn_of_unused_keys(config)
    _warn_of_partial_references(config)
    return config


def read_tree(recipe: str | Path | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings as nested mappings, not yet checked."""
    refuse_flags([str(recipe), *overrides])
    tree = _read_recipe(str(recipe), Path()) if recipe else {}
    apply_settings(tree, [_parse_override(override) for override in overrides])
    return tree


def apply_settings(tree: dict[str, Any], settings: Collection[tuple[str, Any]]) -> None:
    """Sets dotted keys, in order."""
    given = [key for key, value in settings if key.startswith("run.") and value is not None]
    drop_inherited_length(tree, [key.removeprefix("run.") for key in given])
    known_tasks = _task_names(tree)
    for key, value in settings:
        set_key(tree, key, value)
    _refuse_misspelt_tasks(tree, known_tasks)


def _task_names(tree: dict[str, Any]) -> list[str]:
    return list(map(str, tree["tasks"])) if isinstance(tree.get("tasks"), dict) else []


def _refuse_misspelt_tasks(tree: dict[str, Any], known: Sequence[str]) -> None:
    """Any name is a valid one, so a slip would add a task. A task that is meant to be new brings its data."""
    for name in _task_names(tree):
        if name in known or not (hint := suggest(name, known)):
            continue
        match tree["tasks"].get(name):
            case {"data": {"train": _} | {"validation": _}}:
                log.warning("tasks.%s is none of the recipe's tasks, and is added%s", name, hint)
            case _:
                raise InputError(
                    f"tasks.{name}: is none of the recipe's tasks{hint} To add it, set its data.train"
                )


def set_key(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = value


def build_config(tree: dict[str, Any], *, read_only: bool = False) -> Config:
    """A config that is `read_only` starts nothing, so it may lack its secrets and its variables."""
    if problems := removed_key_problems(tree):
        raise InputError("\n".join(problems))
    # A sweep's file is also the recipe that its runs vary.
    sections = {section: keys for section, keys in tree.items() if section != "sweep"}
    resolved, references = resolve_own(sections, required=not read_only)
    try:
        config = Config.model_validate(resolved)
    except ValidationError as error:
        raise InputError(describe(error)) from None
    record_references(config, references)
    if not read_only:
        refuse_placeholders(config)
    hide_in_messages(config)
    return config


def dump_config(config: Config) -> str:
    """The resolved config as a recipe, with placeholders for its secrets."""
    tree = without_secrets(config, as_recipe=True).model_dump(mode="json")
    if steps_are_open(config):
        del tree["run"]["steps"]
    return write_yaml({"format_version": FORMAT_VERSION, STORED_IN: tree["run"]["dir"]} | tree)


def _find_recipe(name: str, beside: Path) -> Path:
    shipped = name.removeprefix("recipes/").removesuffix(".yaml") + ".yaml"
    for path in (beside / Path(name).expanduser(), *(folder / shipped for folder in _RECIPE_FOLDERS)):
        if path.is_file():
            return path
    names = [str(p.relative_to(f).with_suffix("")) for f in _RECIPE_FOLDERS for p in f.rglob("*.yaml")]
    if "=" in name:
        raise InputError(f"{name.partition('=')[0]}=...: a recipe comes first, and the settings after it")
    by_stem = [known for known in names if Path(known).name == Path(shipped).stem]
    hint = f"; did you mean {by_stem[0]}?" if by_stem else suggest(shipped.removesuffix(".yaml"), names)
    raise InputError(f"{beside / name}: no such recipe{hint}")


def _read_recipe(name: str, beside: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = _find_recipe(name, beside)
    if path.resolve() in children:
        raise InputError(f"{path}: the recipe extends itself")
    try:
        tree = read_yaml(path.read_bytes()) or {}
    except BadYaml as error:
        raise InputError(f"{path}:{error.line}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a mapping of sections, such as `model:` and `run:`")
    if is_stored_config(tree):
        locate(tree, path, is_extended=bool(children))
        for problem in removed_key_problems(tree):  # a stored run must still open, so this is no error
            log.warning("%s: %s", path, problem)
        tree = without_removed_keys(tree)
    tree.pop(STORED_IN, None)  # of a stored config that someone has cut down
    if (version := tree.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path}: format_version {version} needs a newer megarl")
    parents = tree.pop("extends", None) or []
    layers = [
        _read_recipe(str(parent), path.parent, (*children, path.resolve()))
        for parent in (parents if isinstance(parents, list) else [parents])
    ]
    merged: dict[str, Any] = {}
    for layer in (*layers, {section: keys for section, keys in tree.items() if keys is not None}):
        if isinstance(run := layer.get("run"), dict):
            drop_inherited_length(merged, [key for key, value in run.items() if value is not None])
        merged = _merge(merged, layer)
    # A task that is left blank is removed if a parent has it, and otherwise inherits everything.
    inherited = {name for layer in layers for name in _task_names(layer)}
    if isinstance(tasks := merged.get("tasks"), dict):
        merged["tasks"] = tasks | {
            name: {} for name in tasks if tasks[name] is None and str(name) not in inherited
        }
    return merged


def _merge(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    key = key.lstrip("+")  # Hydra's mark for a key that the recipe does not have yet
    if not equals or not key:
        raise InputError(f"{override!r}: an override is written key=value")
    return key, _parse_value(key, text)


def _parse_value(key: str, text: str) -> Any:
    kinds = kinds_of(key)
    if means_unset(key, text) or (not text and kinds & {types.NoneType, list}):
        return None
    if not kinds and key.partition(".")[0] != "sweep" and not is_section(key):
        return text  # the key is refused later, together with all other unknown ones
    # Text stays text: as YAML, `####` is a comment and `Answer: 4` a mapping.
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    is_collection = dict in kinds or (list in kinds and text.startswith("["))
    if str in kinds and not quoted and not is_collection:
        if problem := spelt_line_break(key, text):
            raise InputError(f"{key}: {problem}")
        return text
    try:
        value = read_yaml(text, key)
    except BadYaml as error:
        given = "what is given" if may_hold_secrets(key) else repr(text)
        raise InputError(f"{key}: {given} is not a YAML value: {error}") from None
    if value is None and text:
        return text  # all of it was taken for a comment
    if value is None and (Any not in kinds or dict in kinds):  # such as a shell variable that was not set
        raise InputError(f"{key}: has no value; to unset it, write {key}=null")
    return value


def _warn_of_partial_references(config: Config) -> None:
    for place, text in texts_in(config).items():
        if "${oc.env:" in text and not variable_of(text):
            log.warning("%s is used as it stands: a reference is exactly ${oc.env:NAME}", key_of(place))
