"""A prefill is the beginning of the model's turn, written by the agent as a trailing assistant message.

The model continues it. Its tokens are input, like those of a prompt, so they do not train.
"""

from dataclasses import dataclass, replace
from typing import Any

from megarl.chat.messages import Message, text_of
from megarl.chat.thinking import after_thinking, opened_thinking
from megarl.chat.tokenizer import ChatTokenizer, common_prefix_length
from megarl.errors import InputError
from megarl.rollout.parser import ParsedTurn

_QUESTION: Message = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class Prefill:
    history: list[Message]  # the messages before it
    digest: bytes  # of those, for the `TurnIndex`
    text: str  # as the agent sent it
    ids: list[int]  # the tokens of the turn so far, which the model's input ends with

    def rest_of(self, whole: ParsedTurn, begun: ParsedTurn) -> ParsedTurn:
        """Returns what the model added. `begun` is parsed from `ids`, and `whole` from the finished turn."""
        space = self.text[len(self.text.rstrip()) :]  # which the agent has already
        content = _after(begun.content.rstrip(), whole.content).removeprefix(space)
        return replace(whole, content=content, reasoning=_after(begun.reasoning, whole.reasoning))


def split_prefill(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Returns the messages before the prefill, and the prefill: all trailing assistant messages, joined."""
    start = len(messages)
    while start and messages[start - 1]["role"] == "assistant" and "tool_calls" not in messages[start - 1]:
        start -= 1
    if not (parts := messages[start:]):
        if messages[-1]["role"] == "assistant":
            raise InputError("the last message makes tool calls, so their results must follow it")
        return messages, None
    prefill: Message = {"role": "assistant", "content": "".join(map(text_of, parts))}
    if reasoning := "".join(part.get("reasoning_content", "") for part in parts):
        prefill["reasoning_content"] = reasoning
    return messages[:start], prefill


def append_prefill(
    chat: ChatTokenizer, input_ids: list[int], prefill: Message, arguments: dict[str, Any]
) -> tuple[list[int], list[int]]:
    """Returns the input before the turn, and the prefill's tokens. `input_ids` end in a generation prompt.

    The template says how a turn with this text begins. It may name a channel or write empty thinking, and
    it may leave out the tag with which its generation prompt opens the thinking.
    """
    text = text_of(prefill)
    if not (text or prefill.get("reasoning_content")):
        return input_ids, []
    asked = chat.encode_prompt([_QUESTION], "the prefill", template_arguments=arguments)
    if after_thinking(text) != text:  # it has thinking tags of its own
        if opened := opened_thinking(chat.decode(asked, special=True)):
            text = text.lstrip().removeprefix(opened).lstrip()
        return input_ids, chat.encode(text)
    arguments = arguments | {"add_generation_prompt": False, "continue_final_message": True}
    begun = chat.encode_prompt([_QUESTION, prefill], "the prefill", template_arguments=arguments)
    shared = common_prefix_length(asked, begun)
    kept = len(input_ids) - len(asked[shared:])
    if input_ids[kept:] != asked[shared:]:
        raise InputError("the chat template cannot continue a trailing assistant message")
    return input_ids[:kept], begun[shared:]


def _after(beginning: str, text: str) -> str:
    return text[common_prefix_length(beginning, text) :]
