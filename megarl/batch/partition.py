"""Splits a batch's rows into micro-batches of balanced size, the same number for each data-parallel rank."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from megarl.batch.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.prefix_tree import Edge, TreePath, row_paths

type _SizedRows = tuple[int, list[int]]  # a number of tokens, and the rows that have them


class _Unit(NamedTuple):
    """Rows that stay together in one micro-batch, and the edges of the prefix tree that they use."""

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
    """Returns each rank's micro-batches, as lists of row indices.

    A micro-batch has at most `budget` tokens, unless it is a single longer row. Every rank gets the same
    number, a multiple of `multiple`, because pipeline and expert parallelism move in lockstep. Some may
    therefore be empty. With `share_prompts`, rows with the same prompt stay together as far as they fit, and
    an episode is split only if it is over the budget by itself.
    """
    per_round = ranks * multiple
    if share_prompts:
        trees = _trees(batch, rows, budget)
        bundles = _bundles(trees, budget)
        if len(bundles) < per_round:  # computing a prompt twice is better than leaving a rank idle
            fair_share = sum(tokens for tokens, _ in bundles) // per_round
            bundles = _bundles(trees, min(budget, fair_share))
    else:
        lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
        bundles = [(lengths[row], [row]) for row in rows]
    return _assign_to_ranks(_fill_microbatches(bundles, budget, per_round), ranks)


def _fill_microbatches(bundles: list[_SizedRows], budget: int, per_round: int) -> list[_SizedRows]:
    """Puts each bundle, largest first, into the lightest micro-batch. Returns them, largest first.

    Micro-batches are added `per_round` at a time, whenever a bundle fits into none.
    """
    microbatches: list[list[int]] = []
    loads: list[tuple[int, int]] = []  # a heap of (tokens, index in `microbatches`)

    def add_rounds(count: int) -> None:
        for _ in range(count * per_round):
            heapq.heappush(loads, (0, len(microbatches)))
            microbatches.append([])

    total = sum(min(tokens, budget) for tokens, _ in bundles)
    add_rounds(max(1, math.ceil(total / budget / per_round)))
    for tokens, rows in sorted(bundles, reverse=True):
        smallest_load = loads[0][0]
        if smallest_load and smallest_load + tokens > budget:
            add_rounds(1)
        load, lightest = loads[0]
        microbatches[lightest] += rows
        heapq.heapreplace(loads, (load + tokens, lightest))
    return [(load, microbatches[index]) for load, index in sorted(loads, reverse=True)]


def _assign_to_ranks(microbatches: list[_SizedRows], ranks: int) -> list[list[list[int]]]:
    """Hands out one micro-batch to each rank in turn, the largest to the rank with the fewest tokens."""
    plan: list[list[list[int]]] = [[] for _ in range(ranks)]
    totals = [0] * ranks
    for start in range(0, len(microbatches), ranks):
        lightest_first = sorted(range(ranks), key=totals.__getitem__)
        for rank, (tokens, rows) in zip(lightest_first, microbatches[start : start + ranks], strict=True):
            plan[rank].append(rows)
            totals[rank] += tokens
    return plan


def _trees(batch: Batch, rows: Iterable[int], budget: int) -> list[list[_Unit]]:
    """Returns a unit for each episode, grouped by prompt. An episode over the budget gives several units."""
    paths, episode_of = row_paths(batch), EpisodeIndex(batch).of_row.tolist()
    episodes = defaultdict(list)
    for row in rows:
        episodes[episode_of[row]].append(row)
    trees: dict[TreePath, list[_Unit]] = defaultdict(list)
    for members in episodes.values():
        root = paths[members[0]][:1]
        # Sorted by path, rows that share the most are neighbours.
        single_rows = [_Unit([row], set(paths[row])) for row in sorted(members, key=paths.__getitem__)]
        trees[root] += _merged(single_rows, budget) if len(members) > 1 else single_rows
    return list(trees.values())


def _bundles(trees: list[list[_Unit]], limit: int) -> list[_SizedRows]:
    """Merges the units of each tree into bundles of at most `limit` tokens."""
    return [(_tokens(unit.edges), unit.rows) for tree in trees for unit in _merged(tree, limit)]


def _merged(units: list[_Unit], limit: int) -> list[_Unit]:
    """Joins neighbouring units for as long as their distinct edges have at most `limit` tokens."""
    merged = [_Unit([], set())]
    tokens = 0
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
