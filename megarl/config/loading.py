"""Builds a `Config` from a recipe (a YAML file), the recipes that it extends, and `key=value` overrides.

Until the schema has validated them, the settings are a "tree": plain nested dicts, one for each section.
"""

import copy
import logging
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megarl.config.env_variables import record_references, resolve_on_load
from megarl.config.keys import is_section, kinds_of, may_hold_secrets, texts_in
from megarl.config.migrations import is_stored_config, removed_key_problems, without_removed_keys
from megarl.config.mistakes import describe_validation_error, refuse_flags
from megarl.config.run_location import STORED_IN, correct_run_dir
from megarl.config.schema import Config
from megarl.config.secrets import hide_in_messages, refuse_placeholders, without_secrets
from megarl.config.syntax import BadYaml, backslash_n_problem, means_unset, read_yaml, write_yaml
from megarl.config.unused_keys import warn_of_unused_keys
from megarl.errors import InputError, suggest
from megarl.utils.env_references import key_of, variable_of

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent.parent
# A wheel holds the recipes inside the package, and a checkout holds them beside it.
_RECIPE_FOLDERS = (_PACKAGE / "recipes", _PACKAGE.parent / "recipes")
_RUN_LENGTH_KEYS = {"steps", "epochs"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layer:
    """The settings that one file or override gives."""

    origin: str
    tree: dict[str, Any]


def load_config(recipe: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """Loads a recipe, applies `key=value` overrides to it, and returns the validated, frozen config.

    `recipe` is a file, or the name of a shipped recipe, such as `cpu/demo`. Bad input raises an InputError.
    """
    config = build_config(read_tree(recipe, overrides))
    warn_of_unused_keys(config)
    _warn_of_partial_references(config)
    return config


def read_tree(
    recipe: str | Path | None, overrides: Sequence[str] = (), layers: list[Layer] | None = None
) -> dict[str, Any]:
    """Returns the recipe's settings with the overrides applied, not yet validated.

    Each file and override is appended to `layers`, in the order in which they apply.
    """
    layers = [] if layers is None else layers
    refuse_flags([str(recipe), *overrides])
    tree = _read_recipe(str(recipe), Path(), layers) if recipe else {}
    settings = [_parse_override(override) for override in overrides]
    for key, value in settings:
        layers.append(Layer(f"the override of {key}", {}))
        _set_key(layers[-1].tree, key, copy.deepcopy(value))
    apply_settings(tree, settings)
    return tree


def apply_settings(tree: dict[str, Any], settings: Collection[tuple[str, Any]]) -> None:
    """Sets these dotted keys in the tree, in order."""
    run_keys = [key for key, value in settings if key.startswith("run.") and value is not None]
    _drop_inherited_length(tree, [key.removeprefix("run.") for key in run_keys])
    known_tasks = _task_names(tree)
    for key, value in settings:
        _set_key(tree, key, value)
    _refuse_misspelt_tasks(tree, known_tasks)


def build_config(tree: dict[str, Any], *, read_only: bool = False) -> Config:
    """Validates a tree. A `read_only` config starts nothing, so its secrets and variables may be missing."""
    if problems := removed_key_problems(tree):
        raise InputError("\n".join(problems))
    # A sweep's file is also the recipe that its runs vary.
    sections = {section: keys for section, keys in tree.items() if section != "sweep"}
    resolved, references = resolve_on_load(sections, required=not read_only)
    try:
        config = Config.model_validate(resolved)
    except ValidationError as error:
        raise InputError(describe_validation_error(error)) from None
    config = record_references(config, references)
    if not read_only:
        refuse_placeholders(config)
    hide_in_messages(config)
    return config


def recipe_tree(config: Config) -> dict[str, Any]:
    """Returns the settings as a recipe with every key, and placeholders for secrets."""
    tree = without_secrets(config, as_recipe=True).model_dump(mode="json")
    if config.run.steps_are_unresolved:
        del tree["run"]["steps"]
    return tree


def dump_config(config: Config) -> str:
    """Returns the text of a run's `config.yaml`."""
    tree = recipe_tree(config)
    return write_yaml({"format_version": FORMAT_VERSION, STORED_IN: tree["run"]["dir"]} | tree)


def _read_recipe(
    name: str, folder: Path, layers: list[Layer], extended_by: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Returns a recipe's settings, merged over those of the recipes that it extends."""
    path = _find_recipe(name, folder)
    if path.resolve() in extended_by:
        raise InputError(f"{path}: the recipe extends itself")
    tree = _read_file(path, is_extended=bool(extended_by))
    extends = tree.pop("extends", None) or []
    parents = [
        _read_recipe(str(parent), path.parent, layers, (*extended_by, path.resolve()))
        for parent in (extends if isinstance(extends, list) else [extends])
    ]
    own_sections = {section: keys for section, keys in tree.items() if keys is not None}
    layers.append(Layer(str(path.resolve()), copy.deepcopy(own_sections)))
    merged: dict[str, Any] = {}
    for layer in (*parents, own_sections):
        if isinstance(layer.get("run"), dict):
            _drop_inherited_length(merged, [key for key, value in layer["run"].items() if value is not None])
        merged = _merge(merged, layer)
    # A blank task removes a parent's task of that name. If no parent has it, it is a task without own keys.
    inherited_tasks = {task for parent in parents for task in _task_names(parent)}
    if isinstance(merged.get("tasks"), dict):
        merged["tasks"] = {
            task: {} if keys is None and str(task) not in inherited_tasks else keys
            for task, keys in merged["tasks"].items()
        }
    return merged


def _find_recipe(name: str, folder: Path) -> Path:
    """Looks for a file relative to `folder` first, and then among the shipped recipes."""
    shipped_name = name.removeprefix("recipes/").removesuffix(".yaml")
    candidates = [recipes / f"{shipped_name}.yaml" for recipes in _RECIPE_FOLDERS]
    for path in (folder / Path(name).expanduser(), *candidates):
        if path.is_file():
            return path
    if "=" in name:
        raise InputError(f"{name.partition('=')[0]}=...: a recipe comes first, and the settings after it")
    known = [
        str(path.relative_to(recipes).with_suffix(""))
        for recipes in _RECIPE_FOLDERS
        for path in recipes.rglob("*.yaml")
    ]
    same_file_name = [other for other in known if Path(other).name == Path(shipped_name).name]
    hint = f"; did you mean {same_file_name[0]}?" if same_file_name else suggest(shipped_name, known)
    raise InputError(f"{folder / name}: no such recipe{hint}")


def _read_file(path: Path, *, is_extended: bool) -> dict[str, Any]:
    try:
        tree = read_yaml(path.read_bytes()) or {}
    except BadYaml as error:
        raise InputError(f"{path}:{error.line}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a mapping of sections, such as `model:` and `run:`")
    if is_stored_config(tree):
        correct_run_dir(tree, path, is_extended=is_extended)
        for problem in removed_key_problems(tree):  # a stored run must still open, so this is no error
            log.warning("%s: %s", path, problem)
        tree = without_removed_keys(tree)
    tree.pop(STORED_IN, None)  # a recipe that was cut down from a stored config may still have it
    version = tree.pop("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: format_version {version} needs a newer megarl")
    return tree


def _merge(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        both_are_dicts = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_are_dicts else value
    return merged


def _set_key(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = value


def _drop_inherited_length(tree: dict[str, Any], new_run_keys: Collection[str]) -> None:
    """A new `run.steps` or `run.epochs` replaces the inherited length, whichever of the two keys gave it."""
    if _RUN_LENGTH_KEYS & set(new_run_keys) and isinstance(tree.get("run"), dict):
        tree["run"] = {key: value for key, value in tree["run"].items() if key not in _RUN_LENGTH_KEYS}


def _task_names(tree: dict[str, Any]) -> list[str]:
    return list(map(str, tree["tasks"])) if isinstance(tree.get("tasks"), dict) else []


def _refuse_misspelt_tasks(tree: dict[str, Any], known: Sequence[str]) -> None:
    """Any name is valid, so a typo in an override would add a task. A task that is really new has data."""
    for name in _task_names(tree):
        hint = "" if name in known else suggest(name, known)
        if not hint:
            continue
        match tree["tasks"].get(name):
            case {"data": {"train": _} | {"validation": _}}:
                log.warning("tasks.%s is none of the recipe's tasks, and is added%s", name, hint)
            case _:
                raise InputError(
                    f"tasks.{name}: is none of the recipe's tasks{hint} To add it, set its data.train"
                )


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
    # A key that takes text gets it as typed. As YAML, `####` would be a comment and `Answer: 4` a mapping.
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    is_collection = dict in kinds or (list in kinds and text.startswith("["))
    if str in kinds and not is_quoted and not is_collection:
        if problem := backslash_n_problem(key, text):
            raise InputError(f"{key}: {problem}")
        return text
    try:
        value = read_yaml(text, key)
    except BadYaml as error:
        given = "what is given" if may_hold_secrets(key) else repr(text)
        raise InputError(f"{key}: {given} is not a YAML value: {error}") from None
    if value is None and text:
        return text  # YAML took all of it for a comment
    if value is None and (Any not in kinds or dict in kinds):  # such as a shell variable that was not set
        raise InputError(f"{key}: has no value; to unset it, write {key}=null")
    return value


def _warn_of_partial_references(config: Config) -> None:
    for path, text in texts_in(config).items():
        if "${oc.env:" in text and not variable_of(text):
            log.warning("%s is used as it stands: a reference is exactly ${oc.env:NAME}", key_of(path))
