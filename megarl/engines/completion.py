"""A completion, which is what an engine generates for one request, and how it is joined from parts."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from megarl.engines.images import ImageSpan


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # as sampled, including the EOS or the tokens of the stop string
    logprobs: list[float]
    truncated: bool  # the engine's finish reason was `length`
    stop_string: str | None  # the one that ended it, if one did
    weight_version: int  # of the oldest weights that sampled one of its tokens
    # For routing replay, the chosen experts: [input and output tokens except the last, layers * top k].
    routed_experts: np.ndarray | None = None
    prefill_ids: Sequence[int] = ()  # the beginning of the turn, if that was input and not sampled

    def text(self, decode: Callable[[list[int]], str]) -> str:
        """Returns the turn's text before the EOS or the stop string that ended it."""
        ends_in_eos = not (self.stop_string or self.truncated)
        text = decode([*self.prefill_ids, *(self.token_ids[:-1] if ends_in_eos else self.token_ids)])
        if not self.stop_string:
            return text
        start = len(decode(list(self.prefill_ids)))  # a stop string within the prefill stopped nothing
        return text[:start] + text[start:].partition(self.stop_string)[0]


class Generate(Protocol):
    async def __call__(
        self,
        input_ids: list[int],
        max_tokens: int,
        stop: Sequence[str] = (),
        images: Sequence[ImageSpan] = (),
    ) -> Completion:
        """Samples at most `max_tokens` new tokens. `stop` adds to the run's stop strings.

        `input_ids` holds the placeholders of `images`. Any other placeholder is an ordinary token.
        """


class CompletionBuilder:
    """Joins a completion from several replies of an engine.

    A weight sync may abort a request. The client then sends another, which continues from the tokens so far.
    """

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self.tokens: list[int] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._experts: np.ndarray | None = None

    def extend(self, reply: dict[str, Any], count: int) -> None:
        """Takes the first `count` tokens of a reply."""
        if count == 0:
            return
        meta = reply["meta_info"]
        known = self._routed_positions
        if encoded := meta.get("routed_experts"):
            flat = np.frombuffer(base64.b64decode(encoded), np.int32)
            experts = flat.reshape(self._prompt_length + len(self.tokens) + len(reply["output_ids"]) - 1, -1)
            # The engine has routed the earlier parts anew, perhaps under new weights. They keep the routing
            # that they were sampled with, or -1 if a part came without.
            earlier = np.full((known, experts.shape[1]), -1, np.int32)
            if self._experts is not None:
                earlier[: len(self._experts)] = self._experts
            self._experts = np.concatenate([earlier, experts[known:]])
        self.tokens += reply["output_ids"][:count]
        self._logprobs += [entry[0] for entry in meta["output_token_logprobs"][:count]]
        self._versions += [_version_number(span["version"]) for span in meta["weight_versions"]]
        if self._experts is not None:
            self._experts = self._experts[: self._routed_positions]

    def finish(self, *, truncated: bool, stop_string: str | None) -> Completion:
        version = min(self._versions, default=0)
        return Completion(self.tokens, self._logprobs, truncated, stop_string, version, self._experts)

    @property
    def _routed_positions(self) -> int:
        """The number of positions that have gone through the model to give the tokens so far."""
        return self._prompt_length + len(self.tokens) - 1 if self.tokens else 0


def _version_number(version: str) -> int:
    return int(version) if version.isdigit() else 0  # a server starts as "default"
