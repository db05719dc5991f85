"""The budget of turns and tokens that environments and agents share."""

from megarl.rollout.episode import EpisodeBudget


def test_an_observation_leaves_the_model_one_token_and_fits_the_engines_input():
    budget = EpisodeBudget(max_turns=2, max_tokens=10, max_input_tokens=100)
    budget.spend(turns=1, tokens=4)
    assert (budget.turns_left, budget.tokens_left) == (1, 6)
    assert budget.observation_limit(preceding_tokens=20) == 5
    assert budget.observation_limit(preceding_tokens=97) == 3


def test_reservations_hold_turns_and_tokens_until_they_are_released():
    budget = EpisodeBudget(max_turns=2, max_tokens=10, max_input_tokens=100)
    assert budget.try_reserve(tokens=6)
    assert not budget.try_reserve(tokens=5)
    budget.release(tokens=1)
    assert budget.try_reserve(tokens=5)
    budget.release(tokens=3)
    assert not budget.try_reserve(tokens=1)  # there are tokens, but both turns are reserved
    budget.release(turns=1, tokens=2)
    assert budget.try_reserve(tokens=5)
    assert (budget.turns_left, budget.tokens_left) == (2, 10)
