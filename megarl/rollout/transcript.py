"""One row's tokens. They are only ever appended, never tokenised again."""

import math

import numpy as np

from megarl.chat.tokenizer import ChatTokenizer
from megarl.engines.completion import Completion


class Transcript:
    def __init__(self, chat: ChatTokenizer, prompt_ids: list[int], keep_stop_tokens: bool) -> None:
        self._chat, self._keep_stop_tokens = chat, keep_stop_tokens
        self.prompt_ids = prompt_ids
        self.response_ids: list[int] = []
        self.response_mask: list[bool] = []
        self.logprobs: list[float] = []
        self.weight_versions: list[int] = []
        self.end_token: int | None = None  # the EOS of the last turn, if it has one
        self._experts: np.ndarray | None = None

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    def add_turn(self, completion: Completion) -> None:
        ids, stop = completion.token_ids, completion.stop_string
        self.weight_versions.append(completion.weight_version)
        replace_stop = stop is not None and not self._keep_stop_tokens
        kept = self._tokens_before(stop, ids) if stop and replace_stop else len(ids)
        self._append(ids[:kept], completion.logprobs[:kept], trained=True)
        self._add_experts(completion.routed_experts)
        if replace_stop:
            assert self._chat.eos is not None
            self._append([self._chat.eos], [math.nan], trained=True)
        on_eos = stop is None and not completion.truncated
        self.end_token = self.response_ids[-1] if replace_stop or (on_eos and ids) else None

    def add_observation(self, ids: list[int]) -> None:
        self._append(ids, [math.nan] * len(ids), trained=False)

    def routed_experts(self) -> np.ndarray:
        """Flat, with an entry for every token: -1 where the engine told none."""
        if self._experts is None:
            return np.empty(0, np.int16)
        padded = np.full((self.length, self._experts.shape[1]), -1, np.int16)
        padded[: len(self._experts)] = self._experts
        return padded.ravel()

    def _append(self, ids: list[int], logprobs: list[float], *, trained: bool) -> None:
        self.response_ids += ids
        self.logprobs += logprobs
        self.response_mask += [trained] * len(ids)

    def _add_experts(self, experts: np.ndarray | None) -> None:
        if experts is not None:
            # Earlier positions keep the routing under which their successors were sampled.
            known = experts[:0] if self._experts is None else self._experts
            self._experts = np.concatenate([known, experts[len(known) : self.length]])

    def _tokens_before(self, stop: str, ids: list[int]) -> int:
        """How many tokens lie wholly before the stop string. The last never does: it completed it."""
        before = self._chat.decode(ids, special=True).partition(stop)[0]
        count = len(ids) - 1
        while count > 0 and not before.startswith(self._chat.decode(ids[:count], special=True)):
            count -= 1
        return count
