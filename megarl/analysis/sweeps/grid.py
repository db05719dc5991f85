"""Reads a recipe's `sweep:` section, and builds the config of each of its runs."""

import copy
import itertools
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from megarl.config import Config
from megarl.config.keys import is_section
from megarl.config.loading import apply_settings, build_config
from megarl.config.schema.section import OneOrMany, Section, Text
from megarl.config.secrets import has_secret_name
from megarl.errors import InputError, suggest
from megarl.utils.credentials import hide_url_credentials
from megarl.utils.env_references import KeyPath, map_texts, resolve_references, variable_of

# A config for each seed, by the name of the arm, such as "filtered,actor.lr=1e-05".
type ConfigsByArm = dict[str, list[Config]]


class SweepConfig(Section):
    arms: dict[Text, dict[str, Any] | None] = {}
    """Named sets of overrides, written with dotted keys or as nested sections."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """A list of values for each dotted key. Every arm runs with every combination of them."""
    seeds: Annotated[list[NonNegativeInt], OneOrMany, Field(min_length=1)] = [0]
    final: Annotated[list[Text], OneOrMany] = ["val/reward/mean", "reward/mean"]
    """The metrics whose last value the result table shows."""
    mean: Annotated[list[Text], OneOrMany] = []
    """The metrics whose mean over all steps the result table shows."""
    parallel: PositiveInt | None = None
    """How many runs train at the same time. By default, as many as fit on the cluster's free GPUs."""

    @property
    def columns(self) -> list[tuple[str, str]]:
        """The result table's columns. Each is "final" or "mean", and a metric."""
        return [(statistic, metric) for statistic in ("final", "mean") for metric in getattr(self, statistic)]

    @property
    def requested_columns(self) -> list[tuple[str, str]]:
        """The columns that the recipe names itself. A run may well lack the default ones."""
        return [
            (statistic, metric) for statistic, metric in self.columns if statistic in self.model_fields_set
        ]


def read_sweep(tree: dict[str, Any], default_folder: str) -> tuple[SweepConfig, ConfigsByArm]:
    """Builds every run's config now, so that a mistake in any of them is found before the first trains."""
    sweep = _parse_section(tree)
    root = Path(resolve_references((tree.get("run") or {}).get("dir"), "run.dir") or default_folder)
    grid_points = [
        dict(zip(sweep.grid, values, strict=True)) for values in itertools.product(*sweep.grid.values())
    ]
    configs: ConfigsByArm = {}
    folders = set()
    for (label, overrides), point in itertools.product((sweep.arms or {"": None}).items(), grid_points):
        printable = {key: _printable_value(key, value, sweep.grid[key]) for key, value in point.items()}
        name = _arm_name(label, printable)
        # An earlier release wrote every value into the folder's name, secret or not. Its sweeps continue.
        old_folder = _folder_name(_arm_name(label, point))
        exists = os.path.isdir(root / old_folder)  # noqa: PTH112 (pathlib raises on a name that is too long)
        folder = old_folder if exists else _folder_name(name)
        if folder in folders:
            raise InputError(
                f"sweep: two of its arms would share the folder {folder}. Rename one, or remove the repeated "
                "value from sweep.grid"
            )
        folders.add(folder)
        settings = _with_dotted_keys(overrides or {}) | point
        configs[name] = [_run_config(tree, name, settings, seed, root / folder) for seed in sweep.seeds]
    return sweep, configs


def _parse_section(tree: dict[str, Any]) -> SweepConfig:
    if "sweep" not in tree:
        raise InputError("sweep: the recipe has no such section. Add one, or run it with `megarl train`")
    try:
        sweep = SweepConfig.model_validate(tree["sweep"])
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("sweep", *problem["loc"])))
        if problem["type"] == "extra_forbidden":
            hint = suggest(str(problem["loc"][0]), SweepConfig.model_fields)
            raise InputError(f"{key}: unknown key{hint}") from None
        raise InputError(f"{key}: {problem['msg'].lower().removeprefix('value error, ')}") from None
    if len(set(sweep.seeds)) < len(sweep.seeds):
        raise InputError(f"sweep.seeds: {sweep.seeds} repeats a seed. List each seed once")
    return sweep


def _arm_name(label: str, point: dict[str, Any]) -> str:
    parts = [label, *(f"{key}={value}" for key, value in point.items())]
    return ",".join(filter(None, parts)) or "base"


def _folder_name(arm_name: str) -> str:
    return re.sub(r"[^\w.,=+-]+|^\.", "_", arm_name)


def _printable_value(key: str, value: Any, all_values: list[Any]) -> Any:
    """Arms' names are printed and logged, so a value that may hold a secret is named by its position."""

    def hide_secrets(path: KeyPath, text: str) -> str:
        return "" if has_secret_name(path) and not variable_of(text) else hide_url_credentials(text)

    has_secret = map_texts(value, hide_secrets, tuple(key.split("."))) != value
    return f"value-{all_values.index(value) + 1}" if has_secret else value


def _with_dotted_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Turns nested sections, such as `{"actor": {"lr": 1}}`, into dotted keys: `{"actor.lr": 1}`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if is_section(key) and isinstance(value, dict):
            flat |= _with_dotted_keys({f"{key}.{name}": item for name, item in value.items()})
        else:
            flat[key] = value
    return flat


def _run_config(tree: dict[str, Any], arm: str, settings: dict[str, Any], seed: int, folder: Path) -> Config:
    set_by_sweep = {"run.seed": seed, "run.dir": str(folder / f"seed-{seed}")}
    if clashes := sorted(settings.keys() & set_by_sweep.keys()):
        raise InputError(
            f"sweep, {arm}: an arm or the grid may not set {' or '.join(clashes)}, because the sweep gives "
            "each run its seed and folder; list seeds under sweep.seeds"
        )
    tree = copy.deepcopy(tree)
    apply_settings(tree, (settings | set_by_sweep).items())
    try:
        config = build_config(tree)
    except InputError as error:
        raise InputError(f"sweep, {arm}: {error}") from None
    # If the runs fork from an arm of another sweep, each seed forks from the run with the same seed.
    if config.run.start_from and any(Path(config.run.start_from).glob("seed-*")):
        return config.updated({"run.start_from": str(Path(config.run.start_from, f"seed-{seed}"))})
    return config
