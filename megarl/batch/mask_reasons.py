"""The reasons for which a sample is masked, and the test for a response that ends in a loop."""

import enum
import math
from collections.abc import Sequence

from torch import Tensor

from megarl.batch.batch import Batch

# A response ends in a loop if its repeating end meets all three bounds.
_MIN_REPEATS = 4
_MIN_TOKENS = 16
_MIN_SHARE = 1 / 4  # of the response's tokens


class Reason(enum.IntFlag):
    """The bits of `batch.reasons`. `algorithms/masks.py` sets them."""

    PROMPT = enum.auto()  # the prompt's `loss_multiplier` is 0, or the prompt is too long
    ENV = enum.auto()  # the environment or the reward function set `mask_sample`
    TRUNCATED = enum.auto()  # overlong filtering
    OUT_OF_TURNS = enum.auto()  # turn limit filtering
    REWARD_ERROR = enum.auto()  # grading failed
    MISMATCH = (
        enum.auto()
    )  # the engine's and the actor's log-probs differ by more than `mask.max_logprob_gap`
    CUSTOM = enum.auto()  # one of the user's `mask.rules`

    def holds(self, reasons: Tensor) -> Tensor:
        """Returns whether each row has this reason: bool `[B]`."""
        return (reasons & self.value) != 0


def reason_names(reasons: Tensor) -> list[list[str]]:
    """Returns the names of each row's built-in reasons."""
    return [[str(reason.name).lower() for reason in Reason(bits)] for bits in reasons.tolist()]


def masks_by_rule(batch: Batch) -> dict[str, Tensor]:
    """Returns the rows that each of the user's rules masks, by the rule's name."""
    return batch.masked_by_rule if "masked_by_rule" in batch else {}


def named_reasons(batch: Batch) -> list[list[str]]:
    """Returns each row's built-in reasons by name, followed by the names of the user's rules that mask it."""
    names = reason_names(batch.reasons)
    for rule, rows in masks_by_rule(batch).items():
        for row in rows.nonzero().flatten().tolist():
            names[row].append(rule)
    return names


def ends_in_a_loop(tokens: Sequence[int]) -> bool:
    """Whether the response ends by repeating itself exactly, with any period. This takes linear time.

    It tells a response that would never have ended from one that only ran out of room.
    """
    shortest = max(_MIN_TOKENS, math.ceil(_MIN_SHARE * len(tokens)))
    backwards = tokens[::-1]
    # As in Knuth-Morris-Pratt, `borders[n]` is the longest overlap of the last n tokens with themselves,
    # so `n - borders[n]` is their shortest period.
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
