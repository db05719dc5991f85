"""What two sets of mask and advantage settings do to the same rollouts, added up step by step."""

import math
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.batch.mask_reasons import named_reasons

_LENGTH_BINS = 8

type _Reasons = tuple[str, ...]


def row_advantages(batch: Batch) -> Tensor:
    """One number a row: under a per-token estimator, the mean over its sampled tokens."""
    if "advantage" in batch:
        return batch.advantage
    if "token_advantages" not in batch:  # as under sft, which pulls every unmasked row up alike
        return (batch.sample_mask > 0).double()
    return batch.token_advantages.sum() / batch.response_mask.sum().clamp(min=1)


class _Side:
    """Its size grows with the longest response, never with the number of steps."""

    def __init__(self) -> None:
        self._rows, self._tokens = Counter[_Reasons](), Counter[_Reasons]()
        # Of unmasked rows: their count, and the sums of their advantages and of the squares.
        self._by_length = np.zeros((0, 3))

    def add(self, batch: Batch) -> None:
        for names, tokens in zip(named_reasons(batch), batch.response_mask.sum().tolist(), strict=True):
            has_own_name = "custom" in names[:-1]
            reasons = tuple(name for name in names if not (name == "custom" and has_own_name))
            self._rows[reasons] += 1
            self._tokens[reasons] += tokens
        valid = batch.sample_mask > 0
        lengths, advantages = batch.response_ids.lengths[valid].numpy(), row_advantages(batch)[valid].numpy()
        missing = max(0, lengths.max(initial=0) + 1 - len(self._by_length))
        self._by_length = np.pad(self._by_length, ((0, missing), (0, 0)))
        np.add.at(self._by_length, lengths, np.power.outer(advantages, [0, 1, 2]))

    @property
    def longest(self) -> int:
        return len(self._by_length) - 1

    def summary(self, longest: int) -> dict[str, Any]:
        def count(sets: list[_Reasons]) -> dict[str, int]:
            return {"rows": sum(self._rows[s] for s in sets), "tokens": sum(self._tokens[s] for s in sets)}

        sets = sorted(self._rows)
        reasons = sorted({reason for own in sets for reason in own})
        return {
            "trained": count([()]),
            "lost": {reason: count([own for own in sets if reason in own]) for reason in reasons},
            "overlaps": {"+".join(own): count([own]) for own in sets if len(own) > 1},
            "advantage_by_length": self._bins(longest),
            "length_correlation": self._correlation(),
        }

    def _bins(self, longest: int) -> list[dict[str, Any]]:
        width, bins = max(1, math.ceil(longest / _LENGTH_BINS)), []
        for first in range(1, longest + 1, width):
            rows, total, _ = self._by_length[first : first + width].sum(0).tolist()
            last, mean = min(first + width - 1, longest), total / rows if rows else None
            bins.append({"from": first, "to": last, "rows": round(rows), "mean": mean})
        return bins

    def _correlation(self) -> float | None:
        """Pearson's, of advantage with length."""
        rows, sums, squares = self._by_length.T
        if (count := rows.sum()) < 2:
            return None
        offsets = np.arange(len(rows)) - np.arange(len(rows)) @ rows / count
        spread = (offsets**2 @ rows) * (squares.sum() - sums.sum() ** 2 / count)
        return float(offsets @ sums / math.sqrt(spread)) if spread > 1e-12 else None


class Comparison:
    def __init__(self) -> None:
        self._sides = {"baseline": _Side(), "replayed": _Side()}
        self._changes = dict.fromkeys(("cut", "sign_changed", "became_zero", "became_nonzero"), 0)

    def add(self, baseline: Batch, replayed: Batch) -> None:
        """What it reports as rows are whole episodes."""
        baseline, replayed = join_episodes(baseline), join_episodes(replayed)
        self._sides["baseline"].add(baseline)
        self._sides["replayed"].add(replayed)
        # The distance from a mean that equals the reward is 0 only up to rounding.
        before, after = (row_advantages(batch).round(decimals=12).sign() for batch in (baseline, replayed))
        for name, rows in {
            "cut": replayed.response_ids.lengths < baseline.response_ids.lengths,
            "sign_changed": before * after < 0,
            "became_zero": (before != 0) & (after == 0),
            "became_nonzero": (before == 0) & (after != 0),
        }.items():
            self._changes[name] += int(rows.sum())

    def summary(self) -> dict[str, Any]:
        longest = max(side.longest for side in self._sides.values())
        return {name: side.summary(longest) for name, side in self._sides.items()} | {"rows": self._changes}
