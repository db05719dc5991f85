"""Records the tokens of one row while its episode runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from megarl.chat.placeholders import ImageSpan
from megarl.chat.tokenizer import ChatTokenizer
from megarl.engines.completion import Completion
from megarl.rollout.parser import ParsedTurn


class Transcript:
    """One row: a prompt, and a response that consists of the model's turns and the observations between them.

    Tokens are only ever appended. Tokenising the text again could give other ids than the model sampled.
    """

    def __init__(
        self, chat: ChatTokenizer, prompt_ids: list[int], images: Sequence[ImageSpan], keep_stop_tokens: bool
    ) -> None:
        self._chat = chat
        self._keep_stop_tokens = keep_stop_tokens
        self.prompt_ids = prompt_ids
        self.images = tuple(images)  # of the prompt and the observations
        self.response_ids: list[int] = []
        self.response_mask: list[bool] = []  # true for the model's own tokens, which train
        self.logprobs: list[float] = []  # the engine's; NaN for a token that it did not sample
        self.weight_versions: list[int] = []  # one for each turn
        self.end_token: int | None = None  # the EOS of the last turn, if it has one
        self._experts: np.ndarray | None = None
        # Only for an environment or agent:
        self.messages: list[Any] = []  # the row as a conversation, which ends with the model's last turn
        self.tool_calls = 0
        self.broken_calls = 0

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.response_ids

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    def add_turn(self, completion: Completion) -> None:
        """Appends a turn of the model. Without `keep_stop_tokens`, an EOS replaces its stop string."""
        ids, stop = completion.token_ids, completion.stop_string
        self.weight_versions.append(completion.weight_version)
        replace_stop = stop is not None and not self._keep_stop_tokens
        kept = self._count_tokens_before(stop, ids) if stop and replace_stop else len(ids)
        self._append(ids[:kept], completion.logprobs[:kept], trained=True)
        self._add_experts(completion.routed_experts)
        if replace_stop:
            assert self._chat.eos is not None
            self._append([self._chat.eos], [math.nan], trained=True)
        sampled_eos = bool(ids) and stop is None and not completion.truncated
        self.end_token = self.response_ids[-1] if replace_stop or sampled_eos else None

    def describe_turn(self, history: list[Any], reply: dict[str, Any], parsed: ParsedTurn) -> None:
        """Notes what the turn just added means: `reply` is its message, which answers `history`."""
        self.messages = [*history, reply]
        self.tool_calls += len(parsed.calls)
        self.broken_calls += parsed.broken_calls

    def add_observation(self, ids: list[int], images: Sequence[ImageSpan] = ()) -> None:
        """The images' spans are counted from the start of `ids`."""
        self.images += tuple(image.shifted(self.length) for image in images)
        self._append(ids, [math.nan] * len(ids), trained=False)

    def routed_experts(self) -> np.ndarray:
        """Returns each token's experts for routing replay, flattened, with -1 where the engine gave none."""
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
            # Each turn reports the routing of its whole input again. Earlier positions keep their first one,
            # because the tokens after them were sampled under it.
            known = experts[:0] if self._experts is None else self._experts
            self._experts = np.concatenate([known, experts[len(known) : self.length]])

    def _count_tokens_before(self, stop: str, ids: list[int]) -> int:
        """Counts the tokens that lie wholly before the stop string."""
        text_before = self._chat.decode(ids, special=True).partition(stop)[0]
        count = len(ids) - 1  # the last token completed the stop string
        while count > 0 and not text_before.startswith(self._chat.decode(ids[:count], special=True)):
            count -= 1
        return count
