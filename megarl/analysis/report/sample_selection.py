"""Counts all of a run's samples, and chooses those that the page has room for. Each is shown whole.

If not all fit, the page reserves a few samples for each *fate*: an ending together with its mask reasons. The
rest of the room goes to samples of the last step, of the first, and of steps spread evenly between them.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from megarl.analysis.report.sample_cards import Card, CardMaker, ReadRow
from megarl.analysis.samples import SampleSummary

_SAMPLES_PER_ROUND = 16  # every step gets this many before any step gets more
_RESERVED_PER_FATE = 3
_MAX_PASSED_OVER = 16  # if more samples than this are huge, then huge is normal for the run


class Kind(NamedTuple):
    """What the page's filters know of a sample, apart from its step and its text."""

    task: str
    outcome: str
    ending: str
    reasons: tuple[str, ...]

    @classmethod
    def of(cls, sample: SampleSummary) -> "Kind":
        if sample.truncated:
            ending = "truncated, looping" if sample.looping else "truncated, not looping"
        else:
            ending = "out of turns" if sample.out_of_turns else "finished"
        outcome = {1.0: "right", 0.0: "wrong"}.get(sample.correct, "")
        return cls(sample.task, outcome, ending, tuple(sample.reasons))

    @property
    def fate(self) -> tuple[str, ...]:
        return self.ending, *self.reasons


@dataclass(frozen=True)
class _Entry:
    step: int
    rank: int  # among the samples of its step
    first_row: int
    kind: Kind
    card: Card
    size: int


class SampleSelection:
    """Takes the training or the validation samples of one run, a step at a time and in any order."""

    def __init__(self, max_bytes: int, cards: CardMaker) -> None:
        self._max_bytes = max_bytes
        self._cards = cards
        self._counts: dict[Kind, Counter[int]] = defaultdict(Counter)  # by step
        self._steps: set[int] = set()
        self._ends = (0, 0)  # the last step and the first
        self._reserved: list[_Entry] = []
        self._passed_over = 0
        self._others: list[_Entry] = []
        self._best_left_out: tuple[int, int] | None = None  # its step and rank

    @property
    def size(self) -> int:
        return _bytes(self._reserved) + _bytes(self._others)

    def count(self, samples: list[SampleSummary]) -> None:
        for sample in samples:
            self._counts[Kind.of(sample)][sample.step] += 1
        if samples:
            self._steps.add(samples[0].step)
            self._ends = max(self._steps), min(self._steps)

    def steps_to_read(self) -> Iterator[int]:
        """Yields the counted steps that can still add to the page, so that the others' texts stay unread."""
        for step in sorted(self._steps, key=lambda step: self._priority(step, 0)):
            is_missing = (self._has_reserved_room_for(kind) for kind, n in self._counts.items() if n[step])
            if self._has_room_for(step, 0) or any(is_missing):
                yield step

    def offer(self, samples: list[SampleSummary], read_row: ReadRow) -> None:
        """Takes what there is room for of one step's samples, which must have been counted."""
        first_row_of_group = {sample.group: sample.rows[0] for sample in reversed(samples)}
        offered_bytes = 0
        for rank, sample in enumerate(_kinds_in_turn(samples)):
            kind = Kind.of(sample)
            is_reserved = self._has_reserved_room_for(kind)
            if not is_reserved and not self._has_room_for(sample.step, rank):
                continue
            card = self._cards.card(sample, read_row, first_row_of_group[sample.group])
            entry = _Entry(sample.step, rank, sample.rows[0], kind, card, len(json_for_html(card)))
            if is_reserved:
                self._reserved.append(entry)
            elif entry.size > self._max_bytes / 2 and self._passed_over < _MAX_PASSED_OVER:
                self._passed_over += 1  # it would push out most of the others
            else:
                self._others.append(entry)
                offered_bytes += entry.size
                if offered_bytes > self._max_bytes:
                    self._trim()
        self._trim()

    def for_page(self) -> dict[str, Any]:
        """Returns each kind with its true count at each step, and the chosen samples, newest step first."""
        number_of = {kind: number for number, kind in enumerate(self._counts)}
        entries = [*self._reserved, *self._others]
        entries.sort(key=lambda entry: (-entry.step, entry.card["group"], entry.first_row))
        return {
            "kinds": [kind._asdict() | {"counts": counts} for kind, counts in self._counts.items()],
            "cards": [entry.card | {"kind": number_of[entry.kind]} for entry in entries],
        }

    def _priority(self, step: int, rank: int) -> tuple[int, ...]:
        """Lower comes first. Steps with more factors of 2 lead, so any number of them is spread evenly."""
        place = self._ends.index(step) if step in self._ends else len(self._ends)
        return rank // _SAMPLES_PER_ROUND, place, -(step & -step), -step, rank

    def _has_reserved_room_for(self, kind: Kind) -> bool:
        """The first sample of a fate is taken whatever its size."""
        taken = sum(entry.kind.fate == kind.fate for entry in self._reserved)
        return not taken or (taken < _RESERVED_PER_FATE and _bytes(self._reserved) < self._max_bytes / 4)

    def _has_room_for(self, step: int, rank: int) -> bool:
        return not self._best_left_out or self._priority(step, rank) < self._priority(*self._best_left_out)

    def _trim(self) -> None:
        self._others.sort(key=lambda entry: self._priority(entry.step, entry.rank))
        size = _bytes(self._others)
        while size > max(self._max_bytes - _bytes(self._reserved), self._max_bytes / 2):
            entry = self._others.pop()
            size -= entry.size
            self._best_left_out = entry.step, entry.rank


def json_for_html(value: Any) -> bytes:
    """Returns JSON without any `<`, so that no text in it can end the `<script>` element that holds it."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c").encode(errors="replace")


def _bytes(entries: list[_Entry]) -> int:
    return sum(entry.size for entry in entries)


def _kinds_in_turn(samples: list[SampleSummary]) -> Iterator[SampleSummary]:
    """Yields a sample of each kind in turn, so that rare kinds come early."""
    by_kind = defaultdict(list)
    for sample in samples:
        by_kind[Kind.of(sample)].append(sample)
    return filter(None, chain(*zip_longest(*by_kind.values())))
