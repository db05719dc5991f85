"""A chart's numbers, from which the page, the figures and the CSV file are all made."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# Okabe and Ito's, which colour-blind readers can tell apart, and two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")


@dataclass(frozen=True)
class Series:
    """The lists that it has are as long as `x`."""

    arm: str
    x: list[Any]
    value: list[float]
    seeds: list[int]
    std: list[float | None] | None = None  # over the seeds
    low: list[float | None] | None = None  # of an interval
    high: list[float | None] | None = None
    prompts: list[int | None] | None = None
    part: str = ""  # tells an arm's several series apart
    dotted: bool = False


@dataclass(frozen=True)
class Mark:
    """A vertical line."""

    arm: str
    x: float
    text: str


@dataclass(frozen=True)
class Chart:
    name: str
    kind: Literal["lines", "stairs", "bars", "intervals"]  # the last two have names as their `x`
    x_label: str
    series: list[Series]
    marks: list[Mark] = field(default_factory=list)
    note: str = ""

    @property
    def categories(self) -> list[str]:
        """Each series has them in the same order, but may lack some."""
        merged: list[str] = []
        for series in self.series:
            place = 0
            for name in series.x:
                if name not in merged:
                    merged.insert(place, name)
                place = merged.index(name) + 1
        return merged


def over_seeds(arm: str, values: Mapping[Any, Sequence[float]]) -> Series:
    """From each seed's value at each `x`."""
    known = {x: own for x, own in values.items() if own}
    spread = [statistics.stdev(own) if len(own) > 1 else None for own in known.values()]
    return Series(
        arm,
        list(known),
        [statistics.fmean(own) for own in known.values()],
        [len(own) for own in known.values()],
        std=spread if any(value is not None for value in spread) else None,
    )
