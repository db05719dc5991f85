"""Works out which file or override gave each value of a config: `megarl config`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.config.loading import Layer, build_config, read_tree, recipe_tree
from megarl.config.schema import Config
from megarl.config.schema.tasks import TaskConfig
from megarl.config.syntax import write_yaml_line
from megarl.config.unused_keys import warn_of_unused_keys

_DERIVED = "follows from other settings"
_ABSENT = object()

type _Path = tuple[str, ...]


@dataclass(frozen=True)
class ResolvedRecipe:
    settings: dict[str, Any]  # every key, with placeholders for secrets
    origins: dict[_Path, str]  # of each value that is not the default

    def yaml_lines(self) -> Iterator[str]:
        return self._lines(self.settings, ())

    def _lines(self, mapping: dict[str, Any], path: _Path) -> Iterator[str]:
        for key, value in mapping.items():
            start = f"{'  ' * len(path)}{write_yaml_line(key)}:"
            if _has_entries(value):
                yield start
                yield from self._lines(value, (*path, key))
            elif origin := self.origins.get((*path, key)):
                comment = origin if origin.isprintable() else repr(origin)
                yield f"{start} {write_yaml_line(value)}  # {comment}"
            else:
                yield f"{start} {write_yaml_line(value)}"


def resolve_recipe(recipe: str, overrides: Sequence[str]) -> ResolvedRecipe:
    layers: list[Layer] = []
    written = read_tree(recipe, overrides, layers)
    config = build_config(written, read_only=True)
    warn_of_unused_keys(config)
    settings = recipe_tree(config)
    defaults = Config().model_dump(mode="json")
    defaults["tasks"] = {task: TaskConfig().model_dump(mode="json") for task in config.tasks}
    origins = {}
    for path, value in _leaves(settings, ()):
        if value == _find(defaults, path):
            continue
        origins[path] = _DERIVED
        given = _find(written, path)
        if given is not _ABSENT and (given is not None or value is None):  # null may ask for a derived value
            setters = [layer.origin for layer in layers if _find(layer.tree, path) is not _ABSENT]
            origins[path] = setters[-1]
    return ResolvedRecipe(settings, origins)


def _has_entries(value: Any) -> bool:
    return isinstance(value, dict) and bool(value)


def _leaves(mapping: dict[str, Any], path: _Path) -> Iterator[tuple[_Path, Any]]:
    for key, value in mapping.items():
        if _has_entries(value):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), value


def _find(tree: Any, path: _Path) -> Any:
    for key in path:
        if not isinstance(tree, dict):
            return _ABSENT
        # YAML has numbers as keys.
        tree = {str(name): value for name, value in tree.items()}.get(key, _ABSENT)
    return tree
