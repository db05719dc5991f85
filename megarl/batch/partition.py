"""Deals a batch's rows into micro-batches of balanced size, the same number for every rank."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from megarl.batch.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.prefix_tree import Edge, Path, row_paths


class _Unit(NamedTuple):
    """Rows that go into one micro-batch, and the part of the prefix tree that they take."""

    rows: list[int]
    edges: set[Edge]


def partition(
    batch: Batch,
    rows: Iterable[int],
    *,
    ranks: int,
    budget: int,
    multiple: int = 1,
    share_prompts: bool = False,
) -> list[list[list[int]]]:
    """For each rank, its micro-batches as lists of rows.

    Every rank gets the same number, a multiple of `multiple`, since pipeline schedules and expert
    parallelism move in step; some may be empty. Only a row that runs alone exceeds the budget.
    With sharing, an episode's rows are parted only if together they would.
    """
    at_once = ranks * multiple
    if share_prompts:
        trees = _trees(batch, rows, budget)
        bundles = _bundles(trees, budget)
        if len(bundles) < at_once:  # rather compute a prompt twice than leave a rank idle
            fair_share = sum(tokens for tokens, _ in bundles) // at_once
            bundles = _bundles(trees, min(budget, fair_share))
    else:
        lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
        bundles = [(lengths[row], [row]) for row in rows]

    bins: list[list[int]] = []
    loads: list[tuple[int, int]] = []

    def open_bins(rounds: int) -> None:
        for _ in range(rounds * at_once):
            heapq.heappush(loads, (0, len(bins)))
            bins.append([])

    open_bins(max(1, math.ceil(sum(min(tokens, budget) for tokens, _ in bundles) / budget / at_once)))
    for tokens, bundle in sorted(bundles, reverse=True):
        if loads[0][0] and loads[0][0] + tokens > budget:
            open_bins(1)
        load, lightest = loads[0]
        bins[lightest] += bundle
        heapq.heapreplace(loads, (load + tokens, lightest))

    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    loads.sort(reverse=True)
    for start in range(0, len(loads), ranks):
        lightest_first = sorted(range(ranks), key=totals.__getitem__)
        for rank, (load, index) in zip(lightest_first, loads[start : start + ranks], strict=True):
            plan[rank].append(bins[index])
            totals[rank] += load
    return plan


def _trees(batch: Batch, rows: Iterable[int], budget: int) -> list[list[_Unit]]:
    """The episodes, in sets that begin alike. One that is over the budget comes in pieces."""
    paths, episode_of = row_paths(batch), EpisodeIndex(batch).of_row.tolist()
    episodes = defaultdict(list)
    for row in rows:
        episodes[episode_of[row]].append(row)
    trees: dict[Path, list[_Unit]] = defaultdict(list)
    for own in episodes.values():
        root = paths[own[0]][:1]
        # Sorted by path, rows that share the most are neighbours.
        single_rows = [_Unit([row], set(paths[row])) for row in sorted(own, key=paths.__getitem__)]
        trees[root] += _merged(single_rows, budget) if len(own) > 1 else single_rows
    return list(trees.values())


def _bundles(trees: list[list[_Unit]], limit: int) -> list[tuple[int, list[int]]]:
    """Rows that stay together, after the count of their tokens."""
    return [(_tokens(unit.edges), unit.rows) for tree in trees for unit in _merged(tree, limit)]


def _merged(units: list[_Unit], limit: int) -> list[_Unit]:
    """Joins as many neighbours as the limit allows."""
    merged, tokens = [_Unit([], set())], 0
    for unit in units:
        tokens += _tokens(unit.edges - merged[-1].edges)
        if merged[-1].rows and tokens > limit:
            merged.append(_Unit([], set()))
            tokens = _tokens(unit.edges)
        merged[-1].rows.extend(unit.rows)
        merged[-1].edges.update(unit.edges)
    return merged


def _tokens(edges: set[Edge]) -> int:
    return sum(length for _, length in edges)
