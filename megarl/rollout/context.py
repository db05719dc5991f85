"""What all episodes of a task share: the config, the tokenizer, the images and the parser."""

import functools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from megarl.chat.messages import Message
from megarl.chat.placeholders import ImageSpan
from megarl.chat.thinking import opened_thinking
from megarl.chat.tokenizer import ChatTokenizer
from megarl.chat.tools import IGNORED_TOOLS, Tool, describes_tools
from megarl.config import Config
from megarl.engines.completion import Completion
from megarl.errors import InputError
from megarl.rollout.episode import EpisodeBudget, GradedTurn
from megarl.rollout.image_support import open_image_store, read_image_support
from megarl.rollout.parser import TurnParser
from megarl.rollout.transcript import Transcript

log = logging.getLogger(__name__)

_PROMPT_END_TOKENS = 16  # enough for a tag such as <think>, however it is split into tokens
_MAX_BYTES_PER_TOKEN = 32  # more than any messages take as JSON
_MIN_MESSAGE_BYTES = 2**20


class RolloutContext:
    def __init__(self, config: Config, max_prompt_tokens: int) -> None:
        assert config.model.path
        rollout = config.rollout
        self.config = config
        self.max_prompt_tokens = max_prompt_tokens
        self.max_input_tokens = sys.maxsize  # the longest input that the engine takes, at any turn
        support = read_image_support(Path(config.model.path), config.model)
        self.chat = ChatTokenizer(Path(config.model.path), config.data, config.run.dir, support)
        self.images = open_image_store(config, support)
        self._keep_stop_tokens = (
            rollout.has_turns if rollout.keep_stop_tokens is None else rollout.keep_stop_tokens
        )
        if (rollout.stop or rollout.agent) and not self._keep_stop_tokens and self.chat.eos is None:
            raise InputError(
                "rollout.keep_stop_tokens: the tokenizer has no EOS token to put in place of a stop string; "
                "set it to true"
            )
        self.parser = TurnParser(config, self.chat)
        self._warned_topics: set[str] = set()

    @property
    def max_message_bytes(self) -> int:
        """Messages that take more bytes cannot fit into a row, so they need not be tokenised."""
        row_tokens = self.max_prompt_tokens + self.config.rollout.max_new_tokens
        return max(_MIN_MESSAGE_BYTES, _MAX_BYTES_PER_TOKEN * row_tokens)

    async def close(self) -> None:
        await self.parser.close()

    def new_budget(self) -> EpisodeBudget:
        rollout = self.config.rollout
        return EpisodeBudget(rollout.max_turns, rollout.max_new_tokens, self.max_input_tokens)

    def new_row(self, prompt_ids: list[int], images: Sequence[ImageSpan] = ()) -> Transcript:
        return Transcript(self.chat, prompt_ids, images, self._keep_stop_tokens)

    def row_of_prompt(self, prompt_ids: list[int], messages: list[Message]) -> Transcript:
        """`prompt_ids` encode the messages, or are empty."""
        return self.new_row(prompt_ids, self.chat.find_images(prompt_ids, messages))

    def prompt_end(self, input_ids: list[int]) -> str:
        """Decodes the last few tokens before a turn, which show whether the template opened its thinking."""
        return self.chat.decode(input_ids[-_PROMPT_END_TOKENS:], special=True)

    def turn_text(self, completion: Completion) -> str:
        """Decodes a turn for the user's reward function or environment."""
        return completion.text(functools.partial(self.chat.decode, special=self.config.reward.special_tokens))

    def text_with_tags(self, turn: GradedTurn) -> str:
        """Decodes a turn for a built-in reward, which needs the thinking's tags, even the template's."""
        return opened_thinking(turn.prompt_end) + turn.completion.text(self.chat.decode_with_tags)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            log.warning("%s", message)

    def check_tools(self, key: str, messages: list[Message], tools: list[Tool]) -> None:
        """Raises InputError if the model would never see the tools of the environment or agent in `key`.

        That is a mistake in the config, so it ends the run and not just one episode.
        """
        if not tools or self.chat.template.shows_tools or describes_tools(messages, tools):
            return
        if self.config.data.strict:
            raise InputError(f"{key}: has tools, but {IGNORED_TOOLS}")
        self.warn_once("tools", f"{key} has tools, but {IGNORED_TOOLS}")
