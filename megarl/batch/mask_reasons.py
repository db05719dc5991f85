"""Why a sample is masked."""

import enum

from torch import Tensor

from megarl.batch.batch import Batch


class Reason(enum.IntFlag):
    """The bits of `batch.reasons`."""

    PROMPT = enum.auto()
    ENV = enum.auto()
    TRUNCATED = enum.auto()
    REWARD_ERROR = enum.auto()
    MISMATCH = enum.auto()
    CUSTOM = enum.auto()

    def holds(self, reasons: Tensor) -> Tensor:
        """The rows that have this reason: bool `[B]`."""
        return (reasons & self.value) != 0


def reason_names(reasons: Tensor) -> list[list[str]]:
    """Each row's reasons in words."""
    return [[str(reason.name).lower() for reason in Reason(bits)] for bits in reasons.tolist()]


def masks_by_rule(batch: Batch) -> dict[str, Tensor]:
    """The rows that each of the user's rules masks, by the rule's own name."""
    return batch.masked_by_rule if "masked_by_rule" in batch else {}


def named_reasons(batch: Batch) -> list[list[str]]:
    """Each row's reasons in words, with the names of the rules after `custom`."""
    names = reason_names(batch.reasons)
    for rule, rows in masks_by_rule(batch).items():
        for row in rows.nonzero().flatten().tolist():
            names[row].append(rule)
    return names
