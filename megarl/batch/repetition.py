"""Tells a response that repeats itself until the cap from one that only ran out of room."""

import math
from collections.abc import Sequence

_MIN_REPEATS = 4
_MIN_TOKENS = 16
_MIN_SHARE = 1 / 4  # of the response


def ends_in_a_loop(tokens: Sequence[int]) -> bool:
    """Whether a long enough ending repeats often enough, with any period. The time is linear."""
    shortest = max(_MIN_TOKENS, math.ceil(_MIN_SHARE * len(tokens)))
    backwards = tokens[::-1]
    # Knuth, Morris and Pratt: `borders[n]` is the longest overlap of the last n tokens with themselves,
    # so n less that is their shortest period.
    borders, border = [0, 0], 0
    for count, token in enumerate(backwards[1:], 2):
        while border and token != backwards[border]:
            border = borders[border]
        if token == backwards[border]:
            border += 1
        borders.append(border)
        if count >= shortest and count >= _MIN_REPEATS * (count - border):
            return True
    return False
