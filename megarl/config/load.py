"""Reads a recipe, the recipes that it extends, and key=value overrides."""

import logging
import re
import types
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Union, get_args, get_origin

import yaml
from pydantic import ValidationError

from megarl.config.effects import keys_without_effect
from megarl.config.schema import Config
from megarl.config.secrets import without_secrets
from megarl.errors import InputError, suggest

FORMAT_VERSION = 1
_PACKAGE = Path(__file__).parent.parent
# A wheel holds the recipes inside the package, a checkout beside it.
_RECIPE_FOLDERS = (_PACKAGE / "recipes", _PACKAGE.parent / "recipes")
_ANNOTATIONS = {
    f"{section}.{key}": field.annotation
    for section, section_field in Config.model_fields.items()
    for key, field in type(section_field.default).model_fields.items()
}

log = logging.getLogger(__name__)


def load_config(recipe: str | Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """The config of a recipe (a file, or a shipped one's name such as `cpu/demo`) after the overrides."""
    config = build_config(read_tree(recipe, overrides))
    for key, reason in keys_without_effect(config):
        log.warning("%s has no effect: %s", key, reason)
    return config


def read_tree(recipe: str | Path | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The settings as nested mappings, not yet checked."""
    tree = _read_recipe(str(recipe), Path()) if recipe else {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r}: an override is written key=value")
        set_key(tree, key, _parse_value(key, text))
    return tree


def set_key(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, leaf = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[leaf] = value


def build_config(tree: dict[str, Any]) -> Config:
    """A sweep's file is also the recipe that its runs vary."""
    try:
        return Config.model_validate({section: keys for section, keys in tree.items() if section != "sweep"})
    except ValidationError as error:
        raise InputError(_describe(error)) from None


def dump_config(config: Config) -> str:
    """The resolved config as a recipe, less its secrets."""
    tree = {"format_version": FORMAT_VERSION} | without_secrets(config).model_dump(mode="json")
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where plain YAML lets the later one win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that `_Loader` would take for a number."""


# YAML 1.1 takes 1e-5 for text.
_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789"))
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)


def _find_recipe(name: str, beside: Path) -> Path:
    shipped = name.removeprefix("recipes/").removesuffix(".yaml") + ".yaml"
    for path in (beside / Path(name).expanduser(), *(folder / shipped for folder in _RECIPE_FOLDERS)):
        if path.is_file():
            return path
    names = [str(p.relative_to(f).with_suffix("")) for f in _RECIPE_FOLDERS for p in f.rglob("*.yaml")]
    raise InputError(f"{beside / name}: no such recipe{suggest(name, names)}")


def _read_recipe(name: str, beside: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    path = _find_recipe(name, beside)
    if path.resolve() in children:
        raise InputError(f"{path}: the recipe extends itself")
    try:
        tree = yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}:{line}: {error.problem}") from None
    except (yaml.YAMLError, OSError) as error:
        raise InputError(f"{path}: cannot be read as UTF-8 YAML: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path}: a recipe is a mapping of sections, such as `model:` and `run:`")
    if (version := tree.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path}: format_version {version} needs a newer megarl")
    parents = tree.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merge(merged, _read_recipe(str(parent), path.parent, (*children, path.resolve())))
    return _merge(merged, {section: keys for section, keys in tree.items() if keys is not None})


def _merge(base: dict[str, Any], update: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in update.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged


def _kinds(annotation: Any) -> Iterable[Any]:
    """The plain types that an annotation admits, with those of a list's items."""
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kinds(args[0])
    if origin in (Union, types.UnionType, list):
        return [origin, *(kind for arg in args for kind in _kinds(arg))]
    return [origin or annotation]


def _parse_value(key: str, text: str) -> Any:
    kinds = _kinds(str if key.startswith("cluster.env.") else _ANNOTATIONS.get(key))
    if text.lower() in ("null", "none", "") and (types.NoneType in kinds or list in kinds):
        return None
    # Text stays text: as YAML, `####` is a comment and `Answer: 4` a mapping.
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"
    if str in kinds and not quoted and not (list in kinds and text.startswith("[")):
        return text
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        raise InputError(f"{key}: {text!r} is not a YAML value") from None


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        section, _, leaf = key.rpartition(".")
        if key in _ANNOTATIONS:
            return f"{key}: write it as `{leaf}` inside the section `{section}`"
        misplaced = [known for known in _ANNOTATIONS if known.endswith(f".{leaf}")]
        is_section = key in problem["loc"] and isinstance(problem["input"], dict)
        candidates = Config.model_fields if is_section else _ANNOTATIONS
        hint = f"; did you mean {misplaced[0]}?" if len(misplaced) == 1 else suggest(key, candidates)
        return f"{key}: unknown key{hint}"
    if not key:
        return problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        return f"{key}: is a section of keys, not {problem['input']!r}"
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, not {problem['input']!r}"
