"""What an engine gives back for one request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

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

    def text(self, decode: Callable[[list[int]], str]) -> str:
        """What the model said before the EOS or the stop string that ended its turn."""
        if self.stop_string:
            return decode(self.token_ids).partition(self.stop_string)[0]
        return decode(self.token_ids if self.truncated else self.token_ids[:-1])


class Generate(Protocol):
    async def __call__(self, input_ids: list[int], max_tokens: int, stop: Sequence[str] = ()) -> Completion:
        """Samples at most so many new tokens. `stop` adds to the run's stop strings."""
