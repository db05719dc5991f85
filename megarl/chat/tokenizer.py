"""Messages to tokens and tokens to text, by the model's tokenizer and chat template."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megarl.chat.messages import Message, MessageToolCall
from megarl.chat.template import PLACEHOLDER, ChatTemplate
from megarl.chat.thinking import is_tag
from megarl.chat.tools import Tool
from megarl.config.schema import DataConfig
from megarl.errors import InputError

_CUT_MARGIN_TOKENS = 64  # far more than cutting a text can add to the count of its start
_CHARACTERS_PER_TOKEN = 8  # a first guess, generous for most text


def require_chat_template(folder: Path, config: DataConfig) -> None:
    if config.chat_template and not (folder / "chat_template.jinja").is_file():
        path = folder / "tokenizer_config.json"
        try:
            settings = json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise InputError(f"model.path: {path} is not JSON: {error}") from error
        if not settings.get("chat_template") and not config.chat_template_args.get("chat_template"):
            raise InputError(
                f"data.chat_template: the tokenizer in {folder} has no chat template; "
                "set data.chat_template=false to use the prompts' text as it stands"
            )


def shared_length[T](first: Sequence[T], second: Sequence[T]) -> int:
    """Of the prefix that both have."""
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class ChatTokenizer:
    def __init__(self, folder: Path, config: DataConfig, run_folder: str | None = None) -> None:
        require_chat_template(folder, config)
        self._config = config
        self.tokenizer = _load_tokenizer(folder)
        self.template = ChatTemplate(self.tokenizer, config, run_folder)
        self.eos: int | None = self.tokenizer.eos_token_id
        self._added = added = self.tokenizer.added_tokens_decoder
        self._special_but_no_tag = {
            i for i, token in added.items() if token.special and not is_tag(token.content)
        }

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Raises InputError for a lone surrogate, which the JSON escape `\\ud83d` gives, for one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            around = text[max(0, error.start - 40) : error.end + 20]
            raise InputError(
                f"the tokenizer cannot take half of a character, {text[error.start]!r}, in {around!r:.200}"
            ) from None
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def decode_with_tags(self, ids: list[int]) -> str:
        """Of the special tokens, keeps only those that mark thinking or an answer."""
        return self.decode([token for token in ids if token not in self._special_but_no_tag], special=True)

    def encode_prompt(
        self,
        messages: list[Message],
        name: str,
        limit: int | None = None,
        tools: list[Tool] | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> list[int]:
        """The tokens after which the model speaks; none if they are more than `limit`.

        `name` says which prompt it is, in an error. `arguments` are for the template.
        """
        text = self.template.render(messages, name, tools, **arguments or {})
        if limit is not None and self._start_exceeds(text, limit):
            return []
        # A template writes its own BOS, and so does text that was templated beforehand.
        bos = self.tokenizer.bos_token
        has_special = self._config.chat_template or bool(bos and text.startswith(bos))
        ids = self.encode(text, add_special_tokens=not has_special)
        if not ids:
            raise InputError(f"{name} has no tokens")
        return ids if limit is None or len(ids) <= limit else []

    def encode_observation(
        self,
        messages: list[Message],
        end_token: int | None,
        limit: int,
        calls: Sequence[MessageToolCall] = (),
        arguments: dict[str, Any] | None = None,
    ) -> list[int] | None:
        """The tokens between two turns of the model; None if they are more than `limit`.

        `end_token` is the EOS of the first turn, if it has one, and `calls` are its `tool_calls`.
        """
        arguments = arguments or {}
        if self._config.chat_template:
            turn = self._stand_in(calls, arguments)
            text = self._text_after(turn, messages, arguments)
        else:
            text = self.template.render(messages, "")
        if self._start_exceeds(text, limit):
            return None
        ids = self.encode(text)
        if self._config.chat_template:
            ids = ids[self._already_said(ids, turn, end_token, arguments) :]
        return ids if len(ids) <= limit else None

    def _stand_in(self, calls: Sequence[MessageToolCall], arguments: dict[str, Any]) -> Message:
        """A turn that ends in the mark. Templates rewrite earlier turns, so only what follows it is used."""
        if calls:
            *others, last = calls
            marked = last | {
                "function": {"name": last["function"]["name"], "arguments": {"text": PLACEHOLDER}}
            }
            turn: Message = {"role": "assistant", "content": "", "tool_calls": [*others, marked]}
            if PLACEHOLDER in self._render_with(turn, [], arguments | {"add_generation_prompt": False}):
                return turn
        return {"role": "assistant", "content": PLACEHOLDER}

    def _render_with(self, turn: Message, messages: list[Message], arguments: dict[str, Any]) -> str:
        conversation: list[Message] = [{"role": "user", "content": "?"}, turn, *messages]
        return self.template.render(conversation, "the messages after a turn", None, **arguments)

    def _text_after(self, turn: Message, messages: list[Message], arguments: dict[str, Any]) -> str:
        _, found, text = self._render_with(turn, messages, arguments).partition(PLACEHOLDER)
        if not found:
            raise InputError("data.chat_template: the template drops the assistant's earlier turns")
        return text

    def _already_said(
        self, ids: list[int], turn: Message, end_token: int | None, arguments: dict[str, Any]
    ) -> int:
        """How many of the tokens that follow the stand-in's mark the model has written in its own way."""
        as_last_turn = arguments | {"add_generation_prompt": False}
        # GLM's template does not: its model ends a turn by opening the next.
        closes_turns = bool(self._text_after(self._stand_in((), {}), [], as_last_turn).strip())
        count = 0
        if "tool_calls" in turn:  # the rest of the call
            alone = self.encode(self._text_after(turn, [], as_last_turn))
            count = shared_length(alone, ids)
            if closes_turns:
                count = max((i for i in range(count) if ids[i] in self._added), default=count)
        for place in range(count, len(ids) if end_token is not None else 0):
            # A model may have several EOS ids. Whichever it chose stands for the template's.
            if ids[place] == end_token or (closes_turns and ids[place] in self._added):
                return place + 1
            if self.decode([ids[place]], special=True).strip():
                break
        return count

    def _start_exceeds(self, text: str, limit: int) -> bool:
        """Finds out that a huge text is too long, in a time that depends only on the limit."""
        limit += _CUT_MARGIN_TOKENS
        size = limit * _CHARACTERS_PER_TOKEN
        while size < len(text):
            if len(self.encode(text[:size])) > limit:
                return True
            size *= 2
        return False


def _load_tokenizer(folder: Path) -> Any:
    import transformers

    options = {"local_files_only": True, "trust_remote_code": False}
    try:
        # AutoTokenizer takes seconds more to import, and adds nothing to a complete tokenizer.json.
        if (folder / "tokenizer.json").is_file():
            tokenizer = transformers.TokenizersBackend.from_pretrained(folder, **options)
            if tokenizer.eos_token_id is not None:
                return tokenizer
        return transformers.AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(f"model.path: cannot load a tokenizer from {folder}: {error}") from error
