"""The tokens that end the model's turn.

A model's folder lists some, and its chat template may close turns with another. Base models are often
published so: with a ChatML template, and only `<|endoftext|>` as their EOS. A turn ends at either kind, in
SFT's rows, in the engines and in an export.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.chat.messages import Message, MessageToolCall
from megarl.chat.template import PLACEHOLDER
from megarl.chat.tokenizer import ChatTokenizer
from megarl.errors import InputError

_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class StopTokens:
    listed: frozenset[int]  # by the tokenizer and the config files; SGLang stops at these unasked
    of_template: frozenset[int]  # those that the template closes a turn with, if it does

    @property
    def ids(self) -> frozenset[int]:
        return self.listed | self.of_template


def read_stop_tokens(
    folder: Path, chat: ChatTokenizer, overrides: Mapping[str, Any] | None = None
) -> StopTokens:
    """`overrides` are those of the folder's config.json."""
    listed = _eos_ids(_read(folder / "config.json") | dict(overrides or {}))
    listed += _eos_ids(_read(folder / _GENERATION_CONFIG))
    if chat.eos is not None:
        listed.append(chat.eos)
    return StopTokens(frozenset(listed), frozenset(_closing_ids(chat, listed)))


def add_stop_tokens(folder: Path, ids: Iterable[int]) -> None:
    """Lists them in generation_config.json, which transformers, vLLM and SGLang all read."""
    path = folder / _GENERATION_CONFIG
    settings = _read(path)
    if not settings:  # transformers takes these from config.json only while there is no such file
        config = _read(folder / "config.json")
        config = config.get("text_config", {}) | config
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        settings = {name: config[name] for name in names if name in config}
    listed = _eos_ids(settings)
    missing = sorted(set(ids) - set(listed))
    if missing or not path.exists():
        path.write_text(json.dumps(settings | {"eos_token_id": listed + missing}, indent=2))


def _closing_ids(chat: ChatTokenizer, listed: list[int]) -> list[int]:
    """Finds the token that closes an answer, and the one that closes a call, which for gpt-oss is another."""
    if not chat.template.source:
        return []
    special = {i for i, token in chat.tokenizer.added_tokens_decoder.items() if token.special}
    after_answer = _ids_after_placeholder(chat, {"role": "assistant", "content": PLACEHOLDER})
    closing = ([i for i in after_answer if i in listed] or [i for i in after_answer if i in special])[:1]
    if not closing:
        return []
    call: MessageToolCall = {
        "id": "call00000",  # Mistral's templates want nine characters
        "type": "function",
        "function": {"name": "f", "arguments": {"text": PLACEHOLDER}},
    }
    after_call = _ids_after_placeholder(chat, {"role": "assistant", "content": "", "tool_calls": [call]})
    if any(i in listed or i in closing for i in after_call):
        return closing
    return closing + [i for i in after_call if i in special][-1:]


def _ids_after_placeholder(chat: ChatTokenizer, turn: Message) -> list[int]:
    try:
        text = chat.template.render([{"role": "user", "content": "?"}, turn], "", add_generation_prompt=False)
    except InputError:  # the template does not take such turns
        return []
    _, found, after = text.rpartition(PLACEHOLDER)
    return chat.encode(after) if found else []


def _eos_ids(settings: Mapping[str, Any]) -> list[int]:
    eos = settings.get("eos_token_id")
    return [token for token in (eos if isinstance(eos, list) else [eos]) if token is not None]


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
