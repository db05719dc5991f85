"""Turns a written conversation into rows of tokens for supervised fine-tuning (SFT).

Each of the assistant's turns trains in the context that the model would have had when writing it. A
conversation is usually one row. Where the template rewrites earlier turns, as by cutting their thinking, a
new row starts.
"""

import bisect
import json
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megarl.chat.messages import Message, function_of
from megarl.chat.template import PLACEHOLDER
from megarl.chat.thinking import opened_thinking
from megarl.chat.tokenizer import ChatTokenizer, common_prefix_length
from megarl.config.schema.data import DataConfig
from megarl.data.prompt import Prompt, trained_turns
from megarl.data.suspect_rows import refuse_if_strict
from megarl.errors import InputError

_END_OF_THINKING = "</think>"
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# What to do about a part of a turn that the template leaves out.
_HINTS = {
    "content": "give it a turn of its own",
    "<think> block": "turn the template's thinking on",
    **dict.fromkeys(_THINKING_FIELDS, "move it to the field that the template reads, or into <think> tags"),
}


@dataclass(frozen=True)
class SFTText:
    """One row as text. It ends with a turn that trains."""

    text: str
    turns: tuple[slice, ...]  # the characters of each turn that trains

    @property
    def trained(self) -> list[str]:
        return [self.text[turn] for turn in self.turns]

    def trains_on(self, part: str) -> bool:
        """Returns whether a trained turn holds `part`, whose start may lie in the generation prompt."""
        return any(part in self.text[max(0, turn.start - len(part) + 1) : turn.stop] for turn in self.turns)


@dataclass(frozen=True)
class SFTRow:
    """One row as tokens. Its prompt is all that precedes the first token that trains."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[bool]

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


class SFTRowBuilder:
    """Builds rows in two steps: `render` gives their texts, and `tokenize` the tokens of each."""

    def __init__(self, folder: Path, config: DataConfig, run_folder: str | None = None) -> None:
        self.chat = ChatTokenizer(folder, config, run_folder)
        self._config = config
        tokenizer = self.chat.tokenizer
        if not tokenizer.is_fast:
            raise InputError(f"model.path: sft needs a tokenizer.json in {folder}, to find the turns' tokens")
        if self.chat.eos is None:
            raise InputError(f"model.path: the tokenizer in {folder} has no EOS token to end a turn with")
        self._added_tokens = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        self._eos_ids = {self.chat.eos, *_configured_eos_ids(folder)}

    def render(self, prompt: Prompt) -> list[SFTText]:
        turns = self._templated_turns(prompt) if self._config.chat_template else self._plain_turns(prompt)
        texts: list[SFTText] = []
        for context, turn_text in turns:
            span = slice(len(context), len(context) + len(turn_text))
            continues_row = bool(texts) and context.startswith(texts[-1].text)
            earlier_spans = texts.pop().turns if continues_row else ()
            texts.append(SFTText(context + turn_text, (*earlier_spans, span)))
        return texts

    def tokenize(self, text: SFTText) -> SFTRow:
        """Tokenises the text as a whole. A token trains if any of its characters lies in a trained turn."""
        encoded = self.chat.tokenizer(
            text.text,
            add_special_tokens=self.chat.needs_special_tokens(text.text),
            return_offsets_mapping=True,
            verbose=False,
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        while offsets[-1] == (0, 0):  # the tokenizer appended an EOS of its own, after the turn's
            offsets.pop()
        starts, ends = zip(*offsets, strict=True)
        mask = [False] * len(offsets)
        for turn in text.turns:
            first = max(1, bisect.bisect_right(ends, turn.start))  # token 0 has nothing to be predicted from
            end = bisect.bisect_left(starts, turn.stop)
            mask[first:end] = [True] * (end - first)
        prompt_length = mask.index(True) if any(mask) else len(mask)
        return SFTRow(ids[:prompt_length], ids[prompt_length : len(mask)], mask[prompt_length:])

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Raises InputError, before the run, if the template leaves out text that should train.

        One conversation is rendered for each combination of roles, tool calls and kinds of thinking.
        """
        one_per_shape: dict[object, Prompt] = {}
        for prompt in prompts:
            if prompt.loss_multiplier:
                shape = frozenset((m["role"], bool(m.get("tool_calls")), *_parts(m)) for m in prompt.messages)
                one_per_shape.setdefault(shape, prompt)
        left_out: dict[str, Prompt] = {}  # by the part's name
        for prompt in one_per_shape.values():
            texts = self.render(prompt)
            for index in trained_turns(prompt.messages):
                for name, part in _parts(prompt.messages[index]).items():
                    if not any(text.trains_on(part) for text in texts):
                        left_out[name] = prompt
        arguments = self._config.chat_template_args
        is_thinking_off = any("think" in key and value is False for key, value in arguments.items())
        for name, prompt in left_out.items():
            refuse_if_strict(
                f"{prompt.display_name}: the chat template leaves out a turn's {name}, so that would not "
                f"train; {_HINTS[name]}, or remove it, or give another template in data.chat_template_args",
                # A user who has turned thinking off expects it to be left out.
                strict=self._config.strict and (name == "content" or not is_thinking_off),
            )

    def _plain_turns(self, prompt: Prompt) -> Iterator[tuple[str, str]]:
        """Yields the context and text of each trained turn. Without a template, nothing separates them."""
        trained = trained_turns(prompt.messages)
        context = ""
        next_message = 0
        for index, message in enumerate(prompt.messages):
            if message["role"] != "assistant":
                continue
            if message.get("tool_calls"):
                raise InputError(
                    f"data.chat_template: is off, but {prompt.display_name} has tool calls, which only a "
                    "template can write; turn it on, or put the calls into the messages' content"
                )
            context += self.chat.template.render(prompt.messages[next_message:index], "")
            turn_text = self._with_eos(message["content"])
            if index in trained:
                yield context, turn_text
            context += turn_text
            next_message = index + 1

    def _templated_turns(self, prompt: Prompt) -> Iterator[tuple[str, str]]:
        """Yields the context of each trained turn, and its text up to and including its end-of-turn token."""
        for index in trained_turns(prompt.messages):
            history, turn = prompt.messages[:index], prompt.messages[index]
            generation_prompt = self._apply_template(prompt, history, add_generation_prompt=True)
            whole = self._apply_template(prompt, [*history, turn])
            dummy = self._apply_template(prompt, [*history, {"role": "assistant", "content": PLACEHOLDER}])
            before_content, found, after_content = dummy.rpartition(PLACEHOLDER)
            if not found:
                raise InputError(
                    "data.chat_template: the template leaves out the assistant's last turn; "
                    "give another one in data.chat_template_args.chat_template"
                )
            context, turn_text = _split_last_turn(
                whole, generation_prompt, before_content, history[-1]["content"], turn["content"]
            )
            _check_calls_are_rendered(prompt, turn, turn_text)
            yield context, self._through_end_token(prompt, index, turn_text, after_content)

    def _through_end_token(self, prompt: Prompt, index: int, turn_text: str, after_content: str) -> str:
        """Returns the turn's text, cut or extended so that it ends with the token that stops the model.

        `after_content` is what the template writes after a turn's content, such as "<|im_end|>\\n".
        """
        ids = self.chat.encode(after_content)
        end_token = self._first_token_in(ids, self._eos_ids) or self._first_token_in(ids, self._added_tokens)
        if end_token:
            return turn_text.removesuffix(after_content.partition(end_token)[2])
        # The template does not close turns. GLM's model ends one by opening the next; others need their EOS.
        turn = prompt.messages[index]
        following = prompt.messages[index + 1 : index + 2] or [_likely_reply(turn)]
        text = self._apply_template(
            prompt, [*prompt.messages[:index], turn | {"content": PLACEHOLDER}, *following]
        )
        next_opener = self._first_token_in(self.chat.encode(text.partition(PLACEHOLDER)[2]), self._eos_ids)
        if next_opener:
            return turn_text + next_opener
        return self._with_eos(turn_text.rstrip())

    def _first_token_in(self, ids: list[int], wanted: Container[int]) -> str | None:
        return next((self._added_tokens.get(token) for token in ids if token in wanted), None)

    def _apply_template(
        self, prompt: Prompt, messages: list[Message], *, add_generation_prompt: bool = False
    ) -> str:
        return self.chat.template.render(
            messages, prompt.display_name, prompt.tools, add_generation_prompt=add_generation_prompt
        )

    def _with_eos(self, text: str) -> str:
        eos = self.chat.tokenizer.eos_token
        return text.removesuffix(eos) + eos


def _split_last_turn(
    whole: str, generation_prompt: str, before_content: str, question: str, content: str
) -> tuple[str, str]:
    """Splits a rendered conversation, `whole`, into the last turn's context and that turn's text.

    `generation_prompt` is the text from which the model would sample the turn. It is normally a prefix of
    `whole`. If not, the split follows `before_content`, which the template writes before a plain last turn.
    `question` and `content` are the contents of the last two messages.
    """
    if whole.startswith(generation_prompt):
        context = generation_prompt
    else:
        context = whole[: common_prefix_length(before_content, whole)]
    turn_text = whole[len(context) :]

    # DeepSeek's templates cut the thinking even from the last turn. It must train, so it is put back.
    thinking, has_thinking, _ = content.rpartition(_END_OF_THINKING)
    if has_thinking and _END_OF_THINKING not in turn_text:
        if tag := opened_thinking(generation_prompt):
            return generation_prompt, thinking.lstrip().removeprefix(
                tag
            ).lstrip() + _END_OF_THINKING + turn_text
        if not context.rstrip().endswith(_END_OF_THINKING):  # else the settings have turned thinking off
            return context, thinking + _END_OF_THINKING + turn_text

    # If the two renderings differ only after the question, such as in whether the model thinks, `context` is
    # right. Some of Mistral's differ earlier: they show the system message only if the user spoke last.
    differing = generation_prompt[common_prefix_length(generation_prompt, context) :]
    differs_before_question = bool(question.strip()) and question.strip() in differing
    if differs_before_question and not generation_prompt.startswith(context):
        return generation_prompt, turn_text
    return context, turn_text


def _parts(message: Message) -> dict[str, str]:
    """Returns the message's content and its thinking, by the names that errors use, without empty ones."""
    thinking, _, content = message["content"].rpartition(_END_OF_THINKING)
    parts = {"content": content, "<think> block": thinking.strip().removeprefix("<think>")}
    parts |= {field: str(message.get(field, "")) for field in _THINKING_FIELDS}
    return {name: text.strip() for name, text in parts.items() if text.strip()}


def _check_calls_are_rendered(prompt: Prompt, turn: Message, turn_text: str) -> None:
    for call in turn.get("tool_calls") or ():
        name = str(function_of(call).get("name"))
        if name not in turn_text:
            raise InputError(
                f"data.chat_template: the template leaves out the call of {name!r:.50} in "
                f"{prompt.display_name}; give one that shows calls in data.chat_template_args.chat_template"
            )


def _likely_reply(turn: Message) -> Message:
    return {"role": "tool" if turn.get("tool_calls") else "user", "content": "?"}


def _configured_eos_ids(folder: Path) -> Iterator[int]:
    """Yields the EOS ids in the model's config files. An engine ends a turn at any of them."""
    for name in ("config.json", "generation_config.json"):
        try:
            eos = json.loads((folder / name).read_bytes()).get("eos_token_id")
        except (OSError, ValueError):
            continue
        yield from eos if isinstance(eos, list) else [eos]
