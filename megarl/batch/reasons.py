"""Why a sample is masked."""

import enum

from torch import Tensor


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
