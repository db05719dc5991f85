"""Says what to set in megarl for a setting of verl, NeMo RL or slime. The table is `other_trainers.yaml`."""

import functools
from dataclasses import dataclass
from importlib.resources import files

import yaml

TRAINERS = {"verl": "verl", "nemo": "NeMo RL", "slime": "slime"}  # their names, by column of the table
_VERL_PREFIX = "actor_rollout_ref."


@dataclass(frozen=True)
class Translation:
    ours: list[str]  # keys, or key=value; empty if megarl has no such setting
    theirs: dict[str, list[str]]  # by trainer. A name that ends in `*` stands for all that start with it
    note: str


@functools.cache
def read_table() -> dict[str, list[Translation]]:
    """Returns the table's rows, by topic."""
    topics = yaml.safe_load((files("megarl.config") / "other_trainers.yaml").read_bytes())
    return {topic: [_read_row(cells) for cells in rows] for topic, rows in topics.items()}


def advice_for(name: str) -> str | None:
    """Returns what to do instead of setting another trainer's key or flag, or None if the table lacks it."""
    name = name.removeprefix(_VERL_PREFIX)
    if advice := _look_up(name):
        return advice
    if name.startswith("critic."):  # verl's critic repeats its actor's keys, as ours does
        advice = _look_up(name.replace("critic.", "actor.", 1))
        if advice and "set actor." in advice:
            return advice.replace("actor.", "critic.")
    return None


def _read_row(cells: dict[str, str]) -> Translation:
    theirs = {trainer: cells.get(trainer, "").split() for trainer in TRAINERS}
    return Translation(cells.get("ours", "").split(), theirs, cells.get("note", ""))


def _look_up(name: str) -> str | None:
    matches = [
        (pattern, trainer, row)
        for rows in read_table().values()
        for row in rows
        for trainer, patterns in row.theirs.items()
        for pattern in patterns
        if name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1]))
    ]
    if not matches:
        return None
    pattern, trainer, row = max(matches, key=lambda match: len(match[0]))  # the most specific one
    ours = ", ".join(row.ours)
    if pattern.endswith("*"):  # such as --sglang-mem-fraction-static, for which we have rollout.sglang.*
        ours = ours.replace("*", name.removeprefix(pattern[:-1]).replace("-", "_"))
    setting = f"this setting of {TRAINERS[trainer]}"
    advice = f"for {setting}, set {ours}" if ours else f"drop {setting}"
    return f"{advice}. {row.note}" if row.note else advice
