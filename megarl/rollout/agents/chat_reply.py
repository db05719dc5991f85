"""What an agent gets back, before it is put into the protocol in which it asked."""

import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.chat.tokenizer import ChatTokenizer
from megarl.engines.completion import Completion
from megarl.rollout.parser import ParsedTurn


class TokenLogprob(NamedTuple):
    text: str
    logprob: float


@dataclass(frozen=True)
class Choice:
    """One sampled turn. After a prefill, it is only what the model added."""

    turn: ParsedTurn
    output_tokens: int
    is_cut: bool  # by a length limit
    stop_string: str | None  # the one that ended it, if one did
    logprobs: list[TokenLogprob]  # empty unless they were asked for


@dataclass(frozen=True)
class ChatReply:
    """It is kept until the episode ends, in case of a retry, so it holds no reference to the long request."""

    choices: list[Choice]
    input_tokens: int
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def output_tokens(self) -> int:
        return sum(choice.output_tokens for choice in self.choices)


def token_logprobs(chat: ChatTokenizer, completion: Completion) -> list[TokenLogprob]:
    """Gives every sampled token: also those of thinking and of calls, and the EOS."""
    letter = chat.encode("a")  # some tokenizers drop the space before the first token that they decode
    start = len(chat.decode(letter))
    return [
        TokenLogprob(chat.decode([*letter, token], special=True)[start:], logprob)
        for token, logprob in zip(completion.token_ids, completion.logprobs, strict=True)
    ]
