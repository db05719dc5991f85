"""Which cache serves a response."""

from collections import Counter

from megarl.engines.cache_load import CacheId, Move, cache_ids
from megarl.engines.router import Router

CACHES = cache_ids([2, 2])


def router_after(length, engine=1):
    """Its responses so far have had that many tokens."""
    router = Router(engine, CACHES)
    router.close(router.open(CacheId(engine), 10**6, 10**6), length)
    return router


def open_group(router, input_tokens, samples=8, cap=8192):
    home = router.choose_home()
    return [router.open(home, input_tokens, cap) for _ in range(samples)]


def places(responses):
    return Counter(response.cache for response in responses)


def test_a_group_is_spread_evenly_only_if_its_prompt_is_short_beside_a_typical_response():
    router = router_after(1000)
    assert places(open_group(router, 250)) == dict.fromkeys(CACHES, 2)
    assert places(open_group(router, 251)) == {CacheId(1, 1): 8}


def test_the_cap_stands_in_for_a_typical_response_until_one_has_ended():
    router = Router(0, CACHES)
    cancelled = open_group(router, 512)
    assert len(places(cancelled)) == 4
    for response in cancelled:
        router.close(response, None)
    assert len(places(open_group(router, 512))) == 4
    assert len(places(open_group(router, 513))) == 1


def test_a_turn_with_a_small_cap_stays_at_home_however_long_other_responses_are():
    assert len(places(open_group(router_after(8000), 100, cap=64))) == 1


def test_the_youngest_responses_move_and_each_only_once():
    router = router_after(1000)
    responses = open_group(router, 600)
    home, target = responses[0].cache, CacheId(0, 1)
    assert router.move(Move(home, target, 3)) == responses[:-4:-1]
    assert places(responses) == {home: 5, target: 3}
    assert router.count_movable() == {home: 5}
    assert router.move(Move(target, home, 3)) == []


def test_a_short_turn_on_a_long_history_is_not_worth_its_prefill():
    router = router_after(200)
    [turn] = open_group(router, 20_000, samples=1)
    assert router.count_movable() == {}
    assert router.move(Move(turn.cache, CacheId(0), 1)) == []
