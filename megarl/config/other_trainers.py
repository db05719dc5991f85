"""Other trainers' settings, and ours for each. The table is in `other_trainers.yaml`."""

import functools
from dataclasses import dataclass
from importlib.resources import files

import yaml

PEERS = {"verl": "verl", "nemo": "NeMo RL", "slime": "slime"}
_VERL_PREFIX = "actor_rollout_ref."


@dataclass(frozen=True)
class Row:
    ours: list[str]  # keys, or key=value; none if megarl has no such setting
    theirs: dict[str, list[str]]  # by peer. A last `*` stands for any ending
    note: str


@functools.cache
def read_table() -> dict[str, list[Row]]:
    """The rows, by topic."""
    topics = yaml.safe_load((files("megarl.config") / "other_trainers.yaml").read_bytes())
    return {topic: [_row(cells) for cells in rows] for topic, rows in topics.items()}


def advice_for(name: str) -> str | None:
    """What to do instead of setting a peer's key or flag. None if the table does not have it."""
    name = name.removeprefix(_VERL_PREFIX)
    if advice := _look_up(name):
        return advice
    if name.startswith("critic."):  # verl's critic repeats its actor's keys, as ours does
        advice = _look_up(name.replace("critic.", "actor.", 1))
        return advice.replace("actor.", "critic.") if advice and "set actor." in advice else None
    return None


def _row(cells: dict[str, str]) -> Row:
    theirs = {peer: cells.get(peer, "").split() for peer in PEERS}
    return Row(cells.get("ours", "").split(), theirs, cells.get("note", ""))


def _look_up(name: str) -> str | None:
    matches = [
        (pattern, peer, row)
        for rows in read_table().values()
        for row in rows
        for peer, patterns in row.theirs.items()
        for pattern in patterns
        if name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1]))
    ]
    if not matches:
        return None
    pattern, peer, row = max(matches, key=lambda match: len(match[0]))  # the most specific
    ending = name.removeprefix(pattern[:-1]).replace("-", "_") if pattern.endswith("*") else "*"
    ours = ", ".join(row.ours).replace("*", ending)
    advice = (
        f"for this setting of {PEERS[peer]}, set {ours}" if ours else f"drop this setting of {PEERS[peer]}"
    )
    return f"{advice}. {row.note}" if row.note else advice
