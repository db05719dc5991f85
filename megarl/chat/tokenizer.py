"""Turns messages into token ids, and token ids into text, with the model's tokenizer and chat template."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megarl.chat.messages import Message, MessageToolCall, images_of
from megarl.chat.placeholders import ImageSpan, ImageSupport, Placeholders
from megarl.chat.template import PLACEHOLDER, ChatTemplate
from megarl.chat.thinking import is_tag
from megarl.chat.tools import Tool
from megarl.config.schema.data import DataConfig
from megarl.errors import InputError

_CUT_MARGIN_TOKENS = 64  # cutting a text in the middle of a word adds far fewer tokens than this
_CHARACTERS_PER_TOKEN = 8  # a first guess, generous for most text


class ChatTokenizer:
    """A model's Hugging Face tokenizer, together with its chat template."""

    def __init__(
        self,
        folder: Path,
        config: DataConfig,
        run_folder: str | None = None,
        images: ImageSupport | None = None,
    ) -> None:
        require_chat_template(folder, config)
        self._config = config
        self.tokenizer = _load_tokenizer(folder)
        self.placeholders = Placeholders(folder, self.tokenizer, images) if images else None
        self.template = ChatTemplate(self.tokenizer, config, run_folder, placeholders=self.placeholders)
        self.eos: int | None = self.tokenizer.eos_token_id
        self._added_tokens = self.tokenizer.added_tokens_decoder  # by id
        self._special_ids_except_tags = {
            i for i, token in self._added_tokens.items() if token.special and not is_tag(token.content)
        }

    def encode(self, text: str, *, add_special_tokens: bool = False, images: Sequence[str] = ()) -> list[int]:
        """`images` are those that the template has marked in the text.

        Raises InputError for a lone surrogate, such as the JSON escape `\\ud83d` gives.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            around = text[max(0, error.start - 40) : error.end + 20]
            raise InputError(
                f"the tokenizer cannot take half of a character, {text[error.start]!r}, in {around!r:.200}"
            ) from None
        ids = self.tokenizer.encode(self.unmarked(text), add_special_tokens=add_special_tokens, verbose=False)
        if self.placeholders and (expansions := self.placeholders.expansions(text, ids, images)):
            return [new for index, token in enumerate(ids) for new in expansions.get(index, [token])]
        return ids

    def unmarked(self, text: str) -> str:
        """Returns rendered text as the template wrote it, with one placeholder for each image."""
        return self.placeholders.unmarked(text) if self.placeholders else text

    def find_images(self, ids: list[int], messages: Sequence[Message]) -> list[ImageSpan]:
        """`ids` encode these messages, as a prompt or as an observation, or are empty."""
        if not (ids and self.placeholders):
            return []
        return list(self.placeholders.find_spans(ids, images_of(messages)))

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        """Special tokens are left out of the text, unless `special` is set."""
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def decode_with_tags(self, ids: list[int]) -> str:
        """Decodes without special tokens, except for those that mark thinking or an answer."""
        return self.decode([i for i in ids if i not in self._special_ids_except_tags], special=True)

    def needs_special_tokens(self, text: str) -> bool:
        """Returns whether the tokenizer should add its BOS to a rendered prompt.

        A chat template writes the BOS itself, and text that was templated beforehand has one already.
        """
        bos = self.tokenizer.bos_token
        return not (self._config.chat_template or (bos and text.startswith(bos)))

    def encode_prompt(
        self,
        messages: list[Message],
        description: str,
        limit: int | None = None,
        tools: list[Tool] | None = None,
        template_arguments: dict[str, Any] | None = None,
    ) -> list[int]:
        """Returns the tokens after which the model writes its turn, or [] if there are more than `limit`.

        `description` names the prompt in an error.
        """
        text = self.template.render(messages, description, tools, **template_arguments or {})
        if limit is not None and self._is_clearly_too_long(text, limit):
            return []
        ids = self.encode(
            text, add_special_tokens=self.needs_special_tokens(text), images=images_of(messages)
        )
        if not ids:
            raise InputError(f"{description} has no tokens")
        return ids if limit is None or len(ids) <= limit else []

    def encode_observation(
        self,
        messages: list[Message],
        end_token: int | None,
        limit: int,
        tool_calls: Sequence[MessageToolCall] = (),
        template_arguments: dict[str, Any] | None = None,
    ) -> list[int] | None:
        """Returns the tokens between two turns of the model, or None if there are more than `limit`.

        `messages` answer the model's previous turn. `end_token` is the EOS that ended that turn, if one did,
        and `tool_calls` are the calls that it made.

        The previous turn's sampled tokens must stay as they are, but templates rewrite earlier turns. So the
        messages are rendered after a dummy turn that ends in the placeholder, and only what follows is used.
        """
        arguments = template_arguments or {}
        if self._config.chat_template:
            dummy_turn = self._dummy_turn(tool_calls, arguments)
            text = self._text_after(dummy_turn, messages, arguments)
        else:
            text = self.template.render(messages, "")
        if self._is_clearly_too_long(text, limit):
            return None
        ids = self.encode(text, images=images_of(messages))
        if self._config.chat_template:
            ids = ids[self._count_already_sampled(ids, dummy_turn, end_token, arguments) :]
        return ids if len(ids) <= limit else None

    def _dummy_turn(self, tool_calls: Sequence[MessageToolCall], arguments: dict[str, Any]) -> Message:
        """Builds an assistant's turn that ends in the placeholder.

        It has the real turn's calls if the template shows calls, as some templates need them for the results.
        """
        if tool_calls:
            *others, last = tool_calls
            last = last | {"function": {"name": last["function"]["name"], "arguments": {"text": PLACEHOLDER}}}
            turn: Message = {"role": "assistant", "content": "", "tool_calls": [*others, last]}
            with contextlib.suppress(InputError):  # a template that knows no calls may refuse an empty turn
                if PLACEHOLDER in self._render_after(turn, [], arguments | {"add_generation_prompt": False}):
                    return turn
        return {"role": "assistant", "content": PLACEHOLDER}

    def _render_after(self, dummy_turn: Message, messages: list[Message], arguments: dict[str, Any]) -> str:
        conversation: list[Message] = [{"role": "user", "content": "?"}, dummy_turn, *messages]
        return self.template.render(conversation, "the messages after a turn", None, **arguments)

    def _text_after(self, dummy_turn: Message, messages: list[Message], arguments: dict[str, Any]) -> str:
        _, found, text = self._render_after(dummy_turn, messages, arguments).partition(PLACEHOLDER)
        if not found:
            raise InputError(
                "data.chat_template: the template drops the assistant's earlier turns, so it cannot render "
                "several turns; give another one in data.chat_template_args.chat_template"
            )
        return text

    def _count_already_sampled(
        self, ids: list[int], dummy_turn: Message, end_token: int | None, arguments: dict[str, Any]
    ) -> int:
        """Counts the tokens at the start of `ids` that only finish the dummy turn.

        They are the end of its last tool call and its end-of-turn token. The model has sampled its own.
        """
        as_last_turn = arguments | {"add_generation_prompt": False}
        # GLM's template writes nothing after a turn: its model ends a turn by opening the next.
        template_closes_turns = bool(self._text_after(self._dummy_turn((), {}), [], as_last_turn).strip())
        count = 0
        if "tool_calls" in dummy_turn:
            rest_of_turn = self.encode(self._text_after(dummy_turn, [], as_last_turn))
            count = common_prefix_length(rest_of_turn, ids)
            if template_closes_turns:
                # Stop before the end-of-turn token, which the model may not have written.
                count = max((i for i in range(count) if ids[i] in self._added_tokens), default=count)
        if end_token is None:
            return count
        for index in range(count, len(ids)):
            # A model may have several EOS ids. Whichever it sampled stands for the template's.
            if ids[index] == end_token or (template_closes_turns and ids[index] in self._added_tokens):
                return index + 1
            if self.decode([ids[index]], special=True).strip():
                break
        return count

    def _is_clearly_too_long(self, text: str, limit: int) -> bool:
        """Tokenises ever longer prefixes, so that a huge text is refused without being tokenised whole."""
        limit = max(limit, 0) + _CUT_MARGIN_TOKENS
        size = limit * _CHARACTERS_PER_TOKEN
        while size < len(text):
            if len(self.encode(self._without_marks(text[:size]))) > limit:
                return True
            size *= 2
        return False

    def _without_marks(self, text: str) -> str:
        return text.replace(self.placeholders.mark, "") if self.placeholders else text


def require_chat_template(folder: Path, config: DataConfig) -> None:
    """Raises InputError if `data.chat_template` is on and there is no template. It loads no tokenizer."""
    if not config.chat_template or (folder / "chat_template.jinja").is_file():
        return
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


def common_prefix_length[T](first: Sequence[T], second: Sequence[T]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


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
