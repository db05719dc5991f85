"""The `sweep:` section of a recipe, and the config of each run that it stands for."""

import copy
import itertools
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from megarl.config.keys import is_section
from megarl.config.loading import apply_settings, build_config
from megarl.config.schema import Config
from megarl.config.schema.fields import OneOrMany, Section, Text
from megarl.config.secrets import has_secret_name
from megarl.errors import InputError, suggest
from megarl.utils.credentials import hide_url_credentials
from megarl.utils.env_references import KeyPath, map_texts, resolve_references, variable_of


class Sweep(Section):
    arms: dict[Text, dict[str, Any] | None] = {}
    """Named sets of settings, by dotted key or in sections."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Values by dotted key. Each arm runs with each combination."""
    seeds: Annotated[list[NonNegativeInt], OneOrMany, Field(min_length=1)] = [0]
    final: Annotated[list[Text], OneOrMany] = ["val/reward/mean", "reward/mean"]
    """Metrics whose last value goes into the table."""
    mean: Annotated[list[Text], OneOrMany] = []
    """Metrics whose mean over the steps does."""
    parallel: PositiveInt | None = None
    """How many runs go side by side. If unset, as many as a cluster's free GPUs hold."""

    @property
    def metrics(self) -> list[tuple[str, str]]:
        """The table's columns: `final` or `mean`, and a metric."""
        return [(kind, metric) for kind in ("final", "mean") for metric in getattr(self, kind)]

    @property
    def named_metrics(self) -> list[tuple[str, str]]:
        """Without the default ones, which a run may well lack."""
        return [(kind, metric) for kind, metric in self.metrics if kind in self.model_fields_set]


def read_sweep(tree: dict[str, Any], default_folder: str) -> tuple[Sweep, dict[str, list[Config]]]:
    """The section, and for each arm and grid point a config a seed. All are checked before any runs."""
    if "sweep" not in tree:
        raise InputError("sweep: the recipe has no such section")
    try:
        sweep = Sweep.model_validate(tree["sweep"])
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("sweep", *problem["loc"])))
        if problem["type"] == "extra_forbidden":
            raise InputError(
                f"{key}: unknown key{suggest(str(problem['loc'][0]), Sweep.model_fields)}"
            ) from None
        raise InputError(f"{key}: {problem['msg'].lower().removeprefix('value error, ')}") from None
    if len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError("sweep.seeds: a seed stands twice")

    root = Path(resolve_references((tree.get("run") or {}).get("dir"), "run.dir") or default_folder)
    points = [
        dict(zip(sweep.grid, values, strict=True)) for values in itertools.product(*sweep.grid.values())
    ]
    cells: dict[str, list[Config]] = {}
    folders = set()
    for (arm, settings), point in itertools.product((sweep.arms or {"": None}).items(), points):
        name = _name(arm, {key: _label(key, value, sweep.grid[key]) for key, value in point.items()})
        # An earlier release wrote every value into the folder's name.
        earlier = _folder_name(_name(arm, point))
        exists = os.path.isdir(root / earlier)  # noqa: PTH112 (pathlib raises on a name that is too long)
        folder = earlier if exists else _folder_name(name)
        if folder in folders:
            raise InputError(f"sweep: two of its settings would share the folder {folder}")
        folders.add(folder)
        cells[name] = [
            _configure(tree, name, _dotted(settings or {}) | point, seed, root / folder)
            for seed in sweep.seeds
        ]
    return sweep, cells


def _name(arm: str, point: dict[str, Any]) -> str:
    return ",".join(filter(None, [arm, *(f"{key}={value}" for key, value in point.items())])) or "base"


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.,=+-]+|^\.", "_", name)


def _label(key: str, value: Any, values: list[Any]) -> Any:
    """A value that may hold a secret goes by its place in the grid, since names are printed and logged."""

    def public(place: KeyPath, text: str) -> str:
        return "" if has_secret_name(place) and not variable_of(text) else hide_url_credentials(text)

    is_public = map_texts(value, public, tuple(key.split("."))) == value
    return value if is_public else f"value-{values.index(value) + 1}"


def _dotted(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if is_section(key) and isinstance(value, dict):
            flat |= _dotted({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat


def _configure(tree: dict[str, Any], name: str, settings: dict[str, Any], seed: int, folder: Path) -> Config:
    if reserved := " and ".join(sorted(settings.keys() & {"run.seed", "run.dir"})):
        raise InputError(f"sweep, {name}: {reserved} is the sweep's to set; list seeds under sweep.seeds")
    tree = copy.deepcopy(tree)
    own = {"run.seed": seed, "run.dir": str(folder / f"seed-{seed}")}
    apply_settings(tree, (settings | own).items())
    try:
        config = build_config(tree)
    except InputError as error:
        raise InputError(f"sweep, {name}: {error}") from None
    if config.run.start_from and any(Path(config.run.start_from).glob("seed-*")):  # another sweep's arm
        return config.updated({"run.start_from": str(Path(config.run.start_from, f"seed-{seed}"))})
    return config
