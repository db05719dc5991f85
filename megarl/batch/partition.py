"""Deals a batch's rows into micro-batches of balanced size, the same number for every rank."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable

from megarl.batch.batch import Batch


def rows_by_prompt(batch: Batch, rows: Iterable[int], share_prompts: bool) -> list[list[int]]:
    """The rows, in sets that compute their prompt once. Tokens decide this, not group ids."""
    sets, prompts = defaultdict(list), batch.prompt_ids.identities()
    for row in rows:
        sets[prompts[row] if share_prompts else row].append(row)
    return list(sets.values())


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
    """
    at_once = ranks * multiple
    sets = rows_by_prompt(batch, rows, share_prompts)
    bundles = _bundles(batch, sets, budget)
    if len(bundles) < at_once:  # rather compute a prompt twice than leave a rank idle
        fair_share = sum(tokens for tokens, _ in bundles) // at_once
        bundles = _bundles(batch, sets, min(budget, fair_share))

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


def _bundles(batch: Batch, sets: list[list[int]], limit: int) -> list[tuple[int, list[int]]]:
    """Rows that stay together, with their tokens: as many responses to one prompt as the limit allows."""
    prompts, responses = batch.prompt_ids.lengths.tolist(), batch.response_ids.lengths.tolist()
    bundles = []
    for rows in sets:
        tokens, bundle = prompts[rows[0]], list[int]()
        for row in rows:
            if bundle and tokens + responses[row] > limit:
                bundles.append((tokens, bundle))
                tokens, bundle = prompts[row], []
            tokens += responses[row]
            bundle.append(row)
        bundles.append((tokens, bundle))
    return bundles
