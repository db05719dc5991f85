from dataclasses import replace

import pytest

from megarl.data import Prompt, PromptCursor, fingerprint

PROMPTS = [Prompt([{"role": "user", "content": f"q{i}"}], str(i), index=i) for i in range(7)]


def take(cursor, n):
    return [prompt.index for prompt in cursor.take(n)]


def test_without_shuffling_the_order_wraps():
    cursor = PromptCursor(PROMPTS, seed=0, shuffle=False, position=5)
    assert take(cursor, 10) == [5, 6, 0, 1, 2, 3, 4, 5, 6, 0]
    assert cursor.position == 15


def test_each_epoch_and_seed_has_its_own_permutation():
    orders = []
    for seed in (0, 1, 2**40):
        taken = take(PromptCursor(PROMPTS, seed, shuffle=True), 21)
        orders += [tuple(taken[start : start + 7]) for start in (0, 7, 14)]
    assert all(sorted(order) == list(range(7)) for order in orders)
    assert len(set(orders)) == 9


@pytest.mark.parametrize("stop", [0, 3, 7, 16])
def test_resuming_neither_skips_nor_repeats(stop):
    first = PromptCursor(PROMPTS, seed=3, shuffle=True)
    before = take(first, stop)
    after = take(PromptCursor(PROMPTS, seed=3, shuffle=True, position=first.position), 25 - stop)
    assert before + after == take(PromptCursor(PROMPTS, seed=3, shuffle=True), 25)


def test_the_fingerprint_follows_content_and_order_but_not_the_name():
    assert fingerprint([replace(p, data_source="renamed") for p in PROMPTS]) == fingerprint(PROMPTS)
    edits = [{"messages": []}, {"ground_truth": "x"}, {"extra_info": {"a": 1}}, {"loss_multiplier": 0.0}]
    versions = [PROMPTS, PROMPTS[::-1], PROMPTS[1:]]
    versions += [[replace(PROMPTS[0], **edit), *PROMPTS[1:]] for edit in edits]
    assert len({fingerprint(version) for version in versions}) == 7
