"""What an engine gives back for one request."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # as sampled: with the EOS, or with the stop string's tokens
    logprobs: list[float]
    truncated: bool  # the engine's finish reason was `length`
    stop_string: str | None  # the one that ended it, if one did
    weight_version: int  # the oldest that sampled a token
    # [input and output tokens but the last, layers * top k], when the run replays experts.
    routed_experts: np.ndarray | None = None


# Samples at most so many new tokens after the input ids.
type Generate = Callable[[list[int], int], Awaitable[Completion]]
