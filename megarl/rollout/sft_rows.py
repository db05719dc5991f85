"""A written conversation as rows of tokens, in which the assistant's turns train."""

import bisect
import json
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from megarl.chat.messages import Message
from megarl.chat.template import PLACEHOLDER
from megarl.chat.thinking import opened_thinking
from megarl.chat.tokenizer import ChatTokenizer, common_prefix_length
from megarl.config.schema import DataConfig
from megarl.data.prompt import Prompt, trained_turns
from megarl.data.suspect_rows import refuse_if_strict
from megarl.errors import InputError

_END_OF_THINKING = "</think>"
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CURES = {"content": "give it a turn of its own", "<think> block": "turn the template's thinking on"}


@dataclass(frozen=True)
class SFTText:
    """What the model reads, and where in it the turns that train lie. It ends with one."""

    text: str
    turns: tuple[slice, ...]

    @property
    def trained(self) -> list[str]:
        return [self.text[turn] for turn in self.turns]

    def trains(self, part: str) -> bool:
        """Whether a turn holds it. It may begin earlier, where the generation prompt spells its start."""
        return any(part in self.text[max(0, turn.start - len(part) + 1) : turn.stop] for turn in self.turns)


@dataclass(frozen=True)
class SFTRow:
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[bool]

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)


class SFTRowBuilder:
    """Each turn trains in the context that the model would have had when writing it.

    So where a template rewrites earlier turns, as by cutting their thinking, a new row starts.
    """

    def __init__(self, folder: Path, config: DataConfig, run_folder: str | None = None) -> None:
        self.chat, self._config = ChatTokenizer(folder, config, run_folder), config
        tokenizer = self.chat.tokenizer
        if not tokenizer.is_fast:
            raise InputError(f"model.path: sft needs a tokenizer.json in {folder}, to find the turns' tokens")
        if self.chat.eos is None:
            raise InputError(f"model.path: the tokenizer in {folder} has no EOS token to end a turn with")
        self._added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}
        self._stops = {self.chat.eos, *_stop_ids(folder)}

    def render(self, prompt: Prompt) -> list[SFTText]:
        texts: list[SFTText] = []
        for context, said in self._templated(prompt) if self._config.chat_template else self._plain(prompt):
            turn = slice(len(context), len(context) + len(said))
            earlier = texts.pop().turns if texts and context.startswith(texts[-1].text) else ()
            texts.append(SFTText(context + said, (*earlier, turn)))
        return texts

    def tokenize(self, text: SFTText) -> SFTRow:
        """The text is tokenised whole. A token trains if any of its characters lies in a turn."""
        bos = self.chat.tokenizer.bos_token
        has_special = self._config.chat_template or bool(bos and text.text.startswith(bos))
        encoded = self.chat.tokenizer(
            text.text, add_special_tokens=not has_special, return_offsets_mapping=True, verbose=False
        )
        ids, places = encoded["input_ids"], encoded["offset_mapping"]
        while places[-1] == (0, 0):  # an EOS of the tokenizer's own, after the turn's
            places.pop()
        starts, ends = zip(*places, strict=True)
        mask = [False] * len(places)
        for turn in text.turns:
            # Nothing precedes the very first token, so it cannot be predicted.
            first, end = max(1, bisect.bisect_right(ends, turn.start)), bisect.bisect_left(starts, turn.stop)
            mask[first:end] = [True] * (end - first)
        start = mask.index(True) if any(mask) else len(mask)
        return SFTRow(ids[:start], ids[start : len(mask)], mask[start:])

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Tries one conversation of each shape, so that a template's fault shows before the run."""
        kinds: dict[object, Prompt] = {}
        for prompt in (prompt for prompt in prompts if prompt.loss_multiplier):
            shapes = ((m["role"], bool(m.get("tool_calls")), *_parts(m)) for m in prompt.messages)
            kinds.setdefault(frozenset(shapes), prompt)
        left_out: dict[str, Prompt] = {}
        for prompt in kinds.values():
            texts = self.render(prompt)
            for index in trained_turns(prompt.messages):
                for name, part in _parts(prompt.messages[index]).items():
                    if not any(text.trains(part) for text in texts):
                        left_out[name] = prompt
        arguments = self._config.chat_template_args
        is_thinking_off = any("think" in key and value is False for key, value in arguments.items())
        for name, prompt in left_out.items():
            cure = _CURES.get(name, "move it to the field that the template reads, or into <think> tags")
            refuse_if_strict(
                f"{prompt.display_name}: the chat template leaves out a turn's {name}, so that would not "
                f"train; {cure}, or remove it, or give another template in data.chat_template_args",
                strict=self._config.strict and (name == "content" or not is_thinking_off),
            )

    def _plain(self, prompt: Prompt) -> Iterator[tuple[str, str]]:
        """Without a template, a turn follows its context directly, as a sampled one does."""
        text, start, trained = "", 0, trained_turns(prompt.messages)
        for index, message in enumerate(prompt.messages):
            if message["role"] == "assistant":
                if message.get("tool_calls"):
                    raise InputError(f"data.chat_template: is off, but {prompt.display_name} has tool calls")
                text += self.chat.template.render(prompt.messages[start:index], "")
                said = self._with_end(message["content"], self.chat.tokenizer.eos_token)
                if index in trained:
                    yield text, said
                text, start = text + said, index + 1

    def _templated(self, prompt: Prompt) -> Iterator[tuple[str, str]]:
        """For each turn that trains, what precedes it, and its own text through the token that ends it."""
        for index in trained_turns(prompt.messages):
            history, turn = prompt.messages[:index], prompt.messages[index]
            opening = self._render(prompt, history, to_answer=True)
            whole = self._render(prompt, [*history, turn])
            marked = self._render(prompt, [*history, {"role": "assistant", "content": PLACEHOLDER}])
            before, found, closing = marked.rpartition(PLACEHOLDER)
            if not found:
                raise InputError("data.chat_template: the template leaves out the assistant's last turn")
            context, said = _split(opening, before, whole, history[-1]["content"], turn["content"])
            _check_calls(prompt, turn, said)
            yield context, self._ended(prompt, index, said, closing)

    def _ended(self, prompt: Prompt, index: int, said: str, closing: str) -> str:
        """`closing` is what the template writes after a turn's content. Only its end-of-turn token trains."""
        ids = self.chat.encode(closing)
        if end := self._first_of(ids, self._stops) or self._first_of(ids, self._added):
            return said.removesuffix(closing.partition(end)[2])
        # Nothing closes a turn. GLM's model ends one by opening the next; any other needs its EOS.
        following = prompt.messages[index + 1 : index + 2] or [_likely_reply(prompt.messages[index])]
        marked = [*prompt.messages[:index], prompt.messages[index] | {"content": PLACEHOLDER}, *following]
        opener = self._first_of(
            self.chat.encode(self._render(prompt, marked).partition(PLACEHOLDER)[2]), self._stops
        )
        if opener:
            return said + opener
        return self._with_end(said.rstrip(), self.chat.tokenizer.eos_token)

    def _first_of(self, ids: list[int], among: Container[int]) -> str | None:
        return next((self._added.get(token) for token in ids if token in among), None)

    def _render(self, prompt: Prompt, messages: list[Message], *, to_answer: bool = False) -> str:
        template = self.chat.template
        return template.render(messages, prompt.display_name, prompt.tools, add_generation_prompt=to_answer)

    @staticmethod
    def _with_end(said: str, end: str) -> str:
        return said.removesuffix(end) + end


def _split(opening: str, before: str, whole: str, question: str, content: str) -> tuple[str, str]:
    """A conversation's text as the last turn's context, and the rest.

    `opening` is what the model would be asked with, and `before` is what precedes a plain last turn.
    """
    head = opening if whole.startswith(opening) else whole[: common_prefix_length(before, whole)]
    said = whole[len(head) :]
    thinking, has_thought, _ = content.rpartition(_END_OF_THINKING)
    if has_thought and _END_OF_THINKING not in said:  # DeepSeek's templates cut it from the last turn too
        if tag := opened_thinking(opening):
            return opening, thinking.lstrip().removeprefix(tag).lstrip() + _END_OF_THINKING + said
        if not head.rstrip().endswith(_END_OF_THINKING):  # else the settings have turned thinking off
            return head, thinking + _END_OF_THINKING + said
    # Where the two part only after the question, as over whether to think, the template's own text holds.
    # Some of Mistral's part earlier: they show the system message only while the user has the last word.
    parts_earlier = question.strip() and question.strip() in opening[common_prefix_length(opening, head) :]
    return opening if parts_earlier and not opening.startswith(head) else head, said


def _parts(message: Message) -> dict[str, str]:
    """The texts that it has, by name."""
    thinking, _, content = message["content"].rpartition(_END_OF_THINKING)
    parts = {"content": content, "<think> block": thinking.strip().removeprefix("<think>")}
    parts |= {field: str(message.get(field, "")) for field in _THINKING_FIELDS}
    return {name: text.strip() for name, text in parts.items() if text.strip()}


def _check_calls(prompt: Prompt, turn: Message, said: str) -> None:
    for call in turn.get("tool_calls") or ():
        name = str(call.get("function", call).get("name"))
        if name not in said:
            raise InputError(
                f"data.chat_template: the template leaves out the call of {name!r:.50} in "
                f"{prompt.display_name}; give one that shows calls in data.chat_template_args.chat_template"
            )


def _likely_reply(turn: Message) -> Message:
    return {"role": "tool" if turn.get("tool_calls") else "user", "content": "?"}


def _stop_ids(folder: Path) -> Iterator[int]:
    """Those at which an engine ends a turn."""
    for name in ("config.json", "generation_config.json"):
        try:
            stated = json.loads((folder / name).read_bytes()).get("eos_token_id")
        except (OSError, ValueError):
            continue
        yield from stated if isinstance(stated, list) else [stated]
