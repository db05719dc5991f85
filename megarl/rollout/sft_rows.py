"""Turns a written conversation into rows of tokens for supervised fine-tuning (SFT).

Each of the assistant's turns trains in the context that the model would have had when writing it. A
conversation is usually one row. Where the template rewrites earlier turns, as by cutting their thinking, a
new row starts.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from megarl.chat.messages import Message, images_of, text_of
from megarl.chat.placeholders import ImageSpan, ImageSupport
from megarl.chat.stop_tokens import read_stop_tokens
from megarl.chat.template import PLACEHOLDER
from megarl.chat.thinking import opened_thinking
from megarl.chat.tokenizer import ChatTokenizer, common_prefix_length
from megarl.config.schema.data import DataConfig
from megarl.data.prompt import Prompt, trained_turns
from megarl.errors import InputError

END_OF_THINKING = "</think>"
_END_OF_HISTORY = "MEGARL0HISTORY0END"
_PLAIN_TURN: Message = {"role": "assistant", "content": PLACEHOLDER}


@dataclass(frozen=True)
class SFTText:
    """One row as text. It ends with a turn that trains."""

    text: str
    turns: tuple[slice, ...]  # the characters of each turn that trains
    history: Sequence[Message] = ()  # the messages before the last turn, whose images the text marks

    @property
    def trained(self) -> list[str]:
        return [self.text[turn] for turn in self.turns]


@dataclass(frozen=True)
class SFTRow:
    """One row as tokens. Its prompt is all that precedes the first token that trains."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[bool]
    images: Sequence[ImageSpan] = ()

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


class SFTRowBuilder:
    """Builds rows in two steps: `render` gives their texts, and `tokenize` the tokens of each."""

    def __init__(
        self,
        folder: Path,
        config: DataConfig,
        run_folder: str | None = None,
        images: ImageSupport | None = None,
    ) -> None:
        self.chat = ChatTokenizer(folder, config, run_folder, images)
        self.config = config
        tokenizer = self.chat.tokenizer
        if not tokenizer.is_fast:
            raise InputError(f"model.path: sft needs a tokenizer.json in {folder}, to find the turns' tokens")
        if self.chat.eos is None:
            raise InputError(f"model.path: the tokenizer in {folder} has no EOS token to end a turn with")
        stop_ids = read_stop_tokens(folder, self.chat).ids
        added_tokens = tokenizer.added_tokens_decoder
        self._stop_tokens = {i: token.content for i, token in added_tokens.items() if i in stop_ids}

    def render(self, prompt: Prompt) -> list[SFTText]:
        turns = self._templated_turns(prompt) if self.config.chat_template else self._plain_turns(prompt)
        texts: list[SFTText] = []
        for index, (context, turn_text) in zip(trained_turns(prompt.messages), turns, strict=True):
            span = slice(len(context), len(context) + len(turn_text))
            continues_row = bool(texts) and context.startswith(texts[-1].text)
            earlier_spans = texts.pop().turns if continues_row else ()
            texts.append(SFTText(context + turn_text, (*earlier_spans, span), prompt.messages[:index]))
        return texts

    def tokenize(self, text: SFTText) -> SFTRow:
        """Tokenises the text as a whole. A token trains if any of its characters lies in a trained turn."""
        encoded = self.chat.tokenizer(
            self.chat.unmarked(text.text),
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
        ids = ids[: len(mask)]
        if self.chat.placeholders:
            expansions = self.chat.placeholders.expansions(text.text, ids, images_of(text.history))
            for index, expanded in reversed(expansions.items()):
                ids[index : index + 1] = expanded
                mask[index : index + 1] = [mask[index]] * len(expanded)
        prompt_length = mask.index(True) if any(mask) else len(mask)
        images = self.chat.find_images(ids, text.history)
        return SFTRow(ids[:prompt_length], ids[prompt_length:], mask[prompt_length:], images)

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
            turn_text = self._with_eos(text_of(message))
            if index in trained:
                yield context, turn_text
            context += turn_text
            next_message = index + 1

    def _templated_turns(self, prompt: Prompt) -> Iterator[tuple[str, str]]:
        for index in trained_turns(prompt.messages):
            yield self.templated_turn(prompt, index, prompt.messages[index])

    def templated_turn(self, prompt: Prompt, index: int, turn: Message) -> tuple[str, str]:
        """Returns the context of the turn at `index`, and its text up to and including its stop token."""
        history = prompt.messages[:index]
        generation_prompt = self.chat.template.render(
            history, prompt.display_name, prompt.tools, add_generation_prompt=True
        )
        whole = self._apply_template(prompt, [*history, turn])
        if whole.startswith(generation_prompt):
            context, turn_text = generation_prompt, whole[len(generation_prompt) :]
        else:
            context, turn_text = self._split_rewritten(prompt, history, turn, generation_prompt)
        if END_OF_THINKING in self.chat.template.source:
            context, turn_text = _restore_thinking(context, turn_text, generation_prompt, text_of(turn))
        return context, self._through_stop_token(prompt, index, turn_text)

    def _split_rewritten(
        self, prompt: Prompt, history: list[Message], turn: Message, generation_prompt: str
    ) -> tuple[str, str]:
        """Returns the context and the turn's text, if the turn does not just extend the generation prompt.

        Adding a turn may rewrite the messages before it: gpt-oss's template drops their thinking, and
        Mistral's their system message. The model sees them as the generation prompt has them, so only what
        follows the last of them is taken from the rendering with the turn.
        """
        last = history[-1]
        marker: Message = {"role": last["role"], "content": _END_OF_HISTORY}
        history = [*history[:-1], marker if last["role"] == "assistant" else last | marker]
        opening = self._text_after(_END_OF_HISTORY, prompt, history, add_generation_prompt=True)
        text = self._text_after(_END_OF_HISTORY, prompt, [*history, turn])
        if text.startswith(opening):
            return generation_prompt, text[len(opening) :]
        # The turn opens in another way, as when the model is asked to think and this turn has no thinking.
        # It then trains in the context that the template gives it.
        before_content = self._text_after(_END_OF_HISTORY, prompt, [*history, _PLAIN_TURN])
        start = common_prefix_length(before_content.partition(PLACEHOLDER)[0], text)
        shared = common_prefix_length(opening, text[:start])
        return generation_prompt.removesuffix(opening[shared:]) + text[shared:start], text[start:]

    def _through_stop_token(self, prompt: Prompt, index: int, turn_text: str) -> str:
        """Returns the turn's text, cut or extended so that it ends with a token that stops the model."""
        history, turn = prompt.messages[:index], prompt.messages[index]
        after_content = self._text_after(PLACEHOLDER, prompt, [*history, _PLAIN_TURN])  # "<|im_end|>\n"
        if closing := self._first_stop_token(after_content):
            turn_text = turn_text.removesuffix(after_content.partition(closing)[2])
            is_closed = turn_text.endswith(tuple(self._stop_tokens.values()))
            return turn_text if is_closed else turn_text + closing
        # The template does not close turns. GLM's model ends one by opening the next; others need their EOS.
        following = prompt.messages[index + 1 : index + 2] or [_likely_reply(turn)]
        text = self._apply_template(prompt, [*history, turn | {"content": PLACEHOLDER}, *following])
        if next_opener := self._first_stop_token(text.partition(PLACEHOLDER)[2]):
            return turn_text + next_opener
        return self._with_eos(turn_text.rstrip())

    def _first_stop_token(self, text: str) -> str | None:
        return next((self._stop_tokens[i] for i in self.chat.encode(text) if i in self._stop_tokens), None)

    def _text_after(
        self, marker: str, prompt: Prompt, messages: list[Message], *, add_generation_prompt: bool = False
    ) -> str:
        text = self._apply_template(prompt, messages, add_generation_prompt=add_generation_prompt)
        _, found, after = text.rpartition(marker)
        if not found:
            raise InputError(
                f"data.chat_template: the template leaves out a turn of {prompt.display_name}, or the "
                "message before it; give another one in data.chat_template_args.chat_template"
            )
        return after

    def _apply_template(
        self, prompt: Prompt, messages: list[Message], *, add_generation_prompt: bool = False
    ) -> str:
        return self.chat.template.render_unchecked(
            messages, prompt.display_name, prompt.tools, add_generation_prompt=add_generation_prompt
        )

    def _with_eos(self, text: str) -> str:
        eos = self.chat.tokenizer.eos_token
        return text.removesuffix(eos) + eos


def _restore_thinking(context: str, turn_text: str, generation_prompt: str, content: str) -> tuple[str, str]:
    """DeepSeek's templates cut the thinking even from the last turn. It must train, so it is put back."""
    thinking, has_thinking, _ = content.rpartition(END_OF_THINKING)
    if not has_thinking or END_OF_THINKING in turn_text:
        return context, turn_text
    if tag := opened_thinking(generation_prompt):
        return generation_prompt, thinking.lstrip().removeprefix(tag).lstrip() + END_OF_THINKING + turn_text
    if context.rstrip().endswith(END_OF_THINKING):  # the settings have turned thinking off
        return context, turn_text
    return context, thinking + END_OF_THINKING + turn_text


def _likely_reply(turn: Message) -> Message:
    return {"role": "tool" if turn.get("tool_calls") else "user", "content": "?"}
