"""Joins a response from the replies that hold its parts. An abort ends a part, not the response."""

import base64
from typing import Any

import numpy as np

from megarl.engines.completion import Completion


class Response:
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
        meta, told = reply["meta_info"], self._positions
        if encoded := meta.get("routed_experts"):
            flat = np.frombuffer(base64.b64decode(encoded), np.int32)
            experts = flat.reshape(self._prompt_length + len(self.tokens) + len(reply["output_ids"]) - 1, -1)
            # The engine has routed the earlier parts anew, perhaps under new weights. They keep the routing
            # that they were sampled with, or -1 if a part came without.
            earlier = np.full((told, experts.shape[1]), -1, np.int32)
            if self._experts is not None:
                earlier[: len(self._experts)] = self._experts
            self._experts = np.concatenate([earlier, experts[told:]])
        self.tokens += reply["output_ids"][:count]
        self._logprobs += [entry[0] for entry in meta["output_token_logprobs"][:count]]
        self._versions += [_number(span["version"]) for span in meta["weight_versions"]]
        if self._experts is not None:
            self._experts = self._experts[: self._positions]

    def finish(self, *, truncated: bool, stop_string: str | None) -> Completion:
        version = min(self._versions, default=0)
        return Completion(self.tokens, self._logprobs, truncated, stop_string, version, self._experts)

    @property
    def _positions(self) -> int:
        """How many have gone through the model to give the tokens so far."""
        return self._prompt_length + len(self.tokens) - 1 if self.tokens else 0


def _number(version: str) -> int:
    return int(version) if version.isdigit() else 0  # a server starts as "default"
