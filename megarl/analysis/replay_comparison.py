"""Compares what the run's own settings and a replay's overrides do to the same rollouts.

The result is the `comparison` of `megarl replay --json`. There, `baseline` means the run's own settings,
`replayed` means those with the overrides, and `rows` counts samples, each of which may be a whole episode.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.analysis.mask_statistics import (
    DifficultyLevel,
    MaskStatistics,
    check_difficulty_key,
    difficulty_by_group,
    level_names,
)
from megarl.analysis.samples import row_advantages, summarize_batch
from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.batch.mask_reasons import named_reasons
from megarl.config import Config
from megarl.metrics.batch_metrics import SumsByTask, add_sums, batch_sums, metrics_from_sums

_LENGTH_BINS = 8

type _Reasons = tuple[str, ...]  # all the reasons for which a sample is masked; empty if it trains


class ReplayComparison:
    """Adds up any number of steps. Its memory grows with the longest response, and not with the steps."""

    def __init__(self, difficulty_key: str) -> None:
        self._difficulty_key = difficulty_key
        self._stored = _SettingsTotals()
        self._replayed = _SettingsTotals()
        self._changed_samples = dict.fromkeys(("cut", "sign_changed", "became_zero", "became_nonzero"), 0)

    def add_step(self, stored: Batch, stored_config: Config, replayed: Batch, config: Config) -> None:
        """Takes one step's batch twice: masked and scored by the run's config, and by the replay's."""
        stored_samples, replayed_samples = (
            summarize_batch(batch, 0, self._difficulty_key) for batch in (stored, replayed)
        )
        # Both sides use the stored difficulty, so that a prompt is in the same line of both tables.
        levels = difficulty_by_group(stored_samples)
        self._stored.mask_statistics.add_step(stored_samples, levels)
        self._replayed.mask_statistics.add_step(replayed_samples, levels)
        self._stored.add_step(stored, stored_config)
        self._replayed.add_step(replayed, config)
        self._count_changes(join_episodes(stored), join_episodes(replayed))

    def replayed_metrics(self) -> dict[str, float]:
        return metrics_from_sums(self._replayed.metric_sums)

    def summary(self) -> dict[str, Any]:
        levels = self._stored.mask_statistics.by_level
        check_difficulty_key(self._difficulty_key, levels)
        names = level_names(levels)
        longest = max(self._stored.by_length.longest, self._replayed.by_length.longest)
        stored_metrics = metrics_from_sums(self._stored.metric_sums)
        return {
            "baseline": self._stored.summary(longest, names) | {"metrics": stored_metrics},
            "replayed": self._replayed.summary(longest, names),
            "rows": self._changed_samples,
        }

    def _count_changes(self, stored: Batch, replayed: Batch) -> None:
        before, after = _advantage_signs(stored), _advantage_signs(replayed)
        changes = {
            "cut": replayed.response_ids.lengths < stored.response_ids.lengths,
            "sign_changed": before * after < 0,
            "became_zero": (before != 0) & (after == 0),
            "became_nonzero": (before == 0) & (after != 0),
        }
        for name, is_changed in changes.items():
            self._changed_samples[name] += int(is_changed.sum())


def _advantage_signs(batch: Batch) -> Tensor:
    advantages = row_advantages(batch)
    if advantages is None:
        return torch.zeros(len(batch))
    # A reward that equals its group's mean gives an advantage of 0 only up to rounding.
    return advantages.round(decimals=12).sign()


class _SettingsTotals:
    """Everything that is added up for one of the two sets of settings."""

    def __init__(self) -> None:
        self.metric_sums: SumsByTask = {}
        self.mask_statistics = MaskStatistics()
        self.by_length = _AdvantageByLength()
        self._samples = Counter[_Reasons]()
        self._tokens = Counter[_Reasons]()

    def add_step(self, batch: Batch, config: Config) -> None:
        self.metric_sums = add_sums(self.metric_sums, batch_sums(batch, config))
        episodes = join_episodes(batch)
        self.by_length.add_step(episodes)
        for names, tokens in zip(named_reasons(episodes), episodes.response_mask.sum().tolist(), strict=True):
            # A user's rule is listed by its own name, after "custom", which then adds nothing.
            has_named_rule = "custom" in names[:-1]
            reasons = tuple(name for name in names if not (name == "custom" and has_named_rule))
            self._samples[reasons] += 1
            self._tokens[reasons] += tokens

    def summary(self, longest: int, names: dict[DifficultyLevel, str]) -> dict[str, Any]:
        combinations = sorted(self._samples)
        masked = {
            reason: self._count(reasons for reasons in combinations if reason in reasons)
            for reason in sorted(set().union(*combinations))
        }
        overlaps = {"+".join(reasons): self._count([reasons]) for reasons in combinations if len(reasons) > 1}
        return {
            "trained": self._count([()]),
            "lost": masked,
            "overlaps": overlaps,
            "advantage_by_length": self.by_length.bins(longest),
            "length_correlation": self.by_length.correlation(),
            "hidden": self.mask_statistics.summary(names),
        }

    def _count(self, combinations: Iterable[_Reasons]) -> dict[str, int]:
        counts = {"rows": 0, "tokens": 0}
        for reasons in combinations:
            counts["rows"] += self._samples[reasons]
            counts["tokens"] += self._tokens[reasons]
        return counts


class _AdvantageByLength:
    """Shows whether training favours long or short responses. It covers the unmasked samples."""

    def __init__(self) -> None:
        # For each length: the number of samples, the sum of their advantages, and the sum of the squares.
        self._moments = np.zeros((0, 3))

    @property
    def longest(self) -> int:
        return len(self._moments) - 1

    def add_step(self, episodes: Batch) -> None:
        advantages = row_advantages(episodes)
        if advantages is None:
            return
        unmasked = episodes.sample_mask > 0
        lengths = episodes.response_ids.lengths[unmasked].numpy()
        new_lengths = max(0, lengths.max(initial=0) - self.longest)
        self._moments = np.pad(self._moments, ((0, new_lengths), (0, 0)))
        np.add.at(self._moments, lengths, np.power.outer(advantages[unmasked].numpy(), [0, 1, 2]))

    def bins(self, longest: int) -> list[dict[str, Any]]:
        """Returns the mean advantage in equal ranges of length, from 1 to `longest`."""
        width = max(1, math.ceil(longest / _LENGTH_BINS))
        bins = []
        for first in range(1, longest + 1, width):
            count, total, _ = self._moments[first : first + width].sum(0).tolist()
            last = min(first + width - 1, longest)
            mean = total / count if count else None
            bins.append({"from": first, "to": last, "rows": round(count), "mean": mean})
        return bins

    def correlation(self) -> float | None:
        """Returns Pearson's correlation of advantage with length, or None if either is constant."""
        counts, sums, squares = self._moments.T
        samples = counts.sum()
        if samples < 2:
            return None
        lengths = np.arange(len(counts))
        deviations = lengths - lengths @ counts / samples
        spread = (deviations**2 @ counts) * (squares.sum() - sums.sum() ** 2 / samples)
        return float(deviations @ sums / math.sqrt(spread)) if spread > 1e-12 else None
