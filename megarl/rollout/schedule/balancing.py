"""Plans the moves of running responses from fuller KV caches to emptier ones.

A decode step reads every cached token, so the fullest cache is the slowest, and its responses end the step.
The fullest cache is paired with the emptiest, the second fullest with the second emptiest, and so on. Each
pair then moves about half of its difference. With 800,000 tokens in 100 responses on one engine and 400,000
on the other, 25 responses move.
"""

from collections import defaultdict
from collections.abc import Mapping

from megarl.engines.cache_load import CacheLoad, LoadReport, Move

_MIN_GAP = 0.25  # as a share of the fuller cache's tokens; closing a smaller gap does not repay the prefill
_SAFE_STEPS = 64  # a cache with room for this many more steps retracts nothing before a move's abort arrives


def plan_moves(reports: Mapping[int, LoadReport]) -> dict[int, list[Move]]:
    """Takes the reports of the rollout workers, and returns the moves that each is to make."""
    loads = [load for report in reports.values() for load in report.loads if _has_room(load)]
    loads.sort(key=lambda load: load.used_tokens)
    moves = defaultdict(list)
    for target, source in zip(loads[: len(loads) // 2], reversed(loads), strict=False):
        count = _responses_to_move(source, target)
        for worker, report in reports.items():
            if share := min(count, report.movable.get(source.cache, 0)):
                moves[worker].append(Move(source.cache, target.cache, share))
                count -= share
    return dict(moves)


def _has_room(load: CacheLoad) -> bool:
    """A full cache cannot take a response, and must not give one up either.

    When a retracted request is aborted, SGLang does not return its last tokens. Sampling those again would
    give the response a second chance to end there, and so make responses shorter than the policy's.
    """
    return not load.waiting and _free_tokens(load) >= 0


def _free_tokens(load: CacheLoad) -> int:
    return load.capacity - load.used_tokens - _SAFE_STEPS * load.running


def _responses_to_move(source: CacheLoad, target: CacheLoad) -> int:
    gap = source.used_tokens - target.used_tokens
    if not source.running or gap <= _MIN_GAP * source.used_tokens:
        return 0
    tokens_each = source.used_tokens / source.running
    return int(min(gap / 2, _free_tokens(target)) / tokens_each)
