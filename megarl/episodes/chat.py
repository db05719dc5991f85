"""Messages to tokens and tokens to text, by the model's tokenizer and chat template."""

import json
from pathlib import Path
from typing import Any

from megarl.config.schema import DataConfig
from megarl.data.prompt import Message
from megarl.envs.thinking import is_tag
from megarl.errors import InputError

_MARK = "MEGARL0TURN0MARK"
_CUT_MARGIN_TOKENS = 64  # far more than cutting a text can add to the count of its start
_CHARACTERS_PER_TOKEN = 8  # a first guess, generous for most text


def check_chat_template(folder: Path, config: DataConfig) -> None:
    """Raises InputError if a template is wanted and the folder has none. Reads files only."""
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


class Chat:
    def __init__(self, folder: Path, config: DataConfig) -> None:
        check_chat_template(folder, config)
        self._config = config
        self._tokenizer = _load_tokenizer(folder)
        self.eos: int | None = self._tokenizer.eos_token_id
        added = self._tokenizer.added_tokens_decoder.items()
        self._special_but_no_tag = {i for i, token in added if token.special and not is_tag(token.content)}

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def decode_with_tags(self, ids: list[int]) -> str:
        """Of the special tokens, keeps only those that mark thinking or an answer."""
        return self.decode([token for token in ids if token not in self._special_but_no_tag], special=True)

    def prompt(self, messages: list[Message], name: str, limit: int | None = None) -> list[int]:
        """The tokens after which the model speaks; none if they are more than `limit`.

        `name` says which prompt it is, in an error.
        """
        text = self._render(messages, name)
        if limit is not None and self._start_exceeds(text, limit):
            return []
        # A template writes its own BOS, and so does text that was templated beforehand.
        bos = self._tokenizer.bos_token
        has_special = self._config.chat_template or bool(bos and text.startswith(bos))
        ids = self._tokenizer.encode(text, add_special_tokens=not has_special, verbose=False)
        if not ids:
            raise InputError(f"{name} has no tokens")
        return ids if limit is None or len(ids) <= limit else []

    def observation(self, messages: list[Message], end_token: int | None) -> list[int]:
        """The tokens between two turns of the model. `end_token` is the EOS of the first, if it has one."""
        name = "an observation of rollout.environment"
        if not self._config.chat_template:
            return self._tokenizer.encode(self._render(messages, name), add_special_tokens=False)
        # A stand-in turn, because templates rewrite earlier ones: only what follows it is used.
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        _, found, text = self._render(before + messages, name).partition(_MARK)
        if not found:
            raise InputError("data.chat_template: the template drops the assistant's earlier turns")
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if end_token in ids:
            closing = ids.index(end_token)
            if not self.decode(ids[:closing], special=True).strip():
                return ids[closing + 1 :]  # the model has closed its turn itself
        return ids

    def _start_exceeds(self, text: str, limit: int) -> bool:
        """Finds out that a huge text is too long, in a time that depends only on the limit."""
        limit += _CUT_MARGIN_TOKENS
        size = limit * _CHARACTERS_PER_TOKEN
        while size < len(text):
            if len(self._tokenizer.encode(text[:size], add_special_tokens=False, verbose=False)) > limit:
                return True
            size *= 2
        return False

    def _render(self, messages: list[Message], name: str) -> str:
        try:
            if not self._config.chat_template:
                return "\n\n".join(message["content"] for message in messages)
            arguments = (
                {"add_generation_prompt": True} | self._config.chat_template_args | {"tokenize": False}
            )
            return self._tokenizer.apply_chat_template(messages, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            reason = f"{type(error).__name__}: {error}"
            raise InputError(f"data.chat_template: cannot render {name}: {reason}") from error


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
