"""What all of a task's episodes share, however they are played, and what each of them leaves."""

import functools
import logging
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.chat.messages import Message
from megarl.chat.thinking import opened_thinking
from megarl.chat.tokenizer import ChatTokenizer
from megarl.chat.tools import IGNORED_TOOLS, Tool, describes_tools
from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.engines.completion import Completion
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.functions import BUILTIN_REWARDS
from megarl.rewards.grader_pool import GraderPool
from megarl.rewards.score import Score
from megarl.rollout.parser import TurnParser
from megarl.rollout.transcript import Transcript

log = logging.getLogger(__name__)

_UNGRADED = Score(math.nan)
_TAG_TOKENS = 16  # enough for a tag at the end of a prompt, however it is split


@dataclass(frozen=True)
class EpisodeResult:
    """One episode."""

    rows: list[Transcript]
    score: Score = _UNGRADED
    truncated: bool = False
    text: str | None = None  # of its only turn, if it is not a conversation
    skipped: bool = False  # for the prompt's sake
    turns: int = 0  # that an agent was given
    cut_turns: int = 0  # of those, how many a length limit cut and the agent went on from


@dataclass(frozen=True)
class GradedTurn:
    """The one that the reward function grades."""

    messages: list[Any]  # all that precedes it
    prompt_end: str
    completion: Completion
    row: Transcript


class RolloutContext:
    def __init__(self, config: Config, max_prompt_tokens: int) -> None:
        assert config.model.path
        self.config, self.max_prompt_tokens = config, max_prompt_tokens
        self.max_input_tokens = sys.maxsize  # of any turn
        self.chat = ChatTokenizer(Path(config.model.path), config.data, config.run.dir)
        rollout = config.rollout
        self._keep_stop_tokens = (
            rollout.has_turns if rollout.keep_stop_tokens is None else rollout.keep_stop_tokens
        )
        if (rollout.stop or rollout.agent) and not self._keep_stop_tokens and self.chat.eos is None:
            raise InputError("rollout.keep_stop_tokens: must be on, as the tokenizer has no EOS")
        self.parser = TurnParser(config, self.chat)
        self._graders = GraderPool.from_config(config) if config.reward.function else None
        self._warned: set[str] = set()

    @property
    def most_bytes(self) -> int:
        """Messages that take more cannot fit into a row."""
        return max(2**20, 32 * (self.max_prompt_tokens + self.config.rollout.max_new_tokens))

    async def close(self) -> None:
        await self.parser.close()
        if self._graders:
            await self._graders.close()

    def transcript(self, prompt_ids: list[int]) -> Transcript:
        return Transcript(self.chat, prompt_ids, self._keep_stop_tokens)

    def prompt_end(self, ids: list[int]) -> str:
        """Enough of it to tell whether the template has opened the model's thinking."""
        return self.chat.decode(ids[-_TAG_TOKENS:], special=True)

    def text(self, completion: Completion) -> str:
        """A turn as a user's code sees it."""
        return completion.text(functools.partial(self.chat.decode, special=self.config.reward.special_tokens))

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)

    def check_tools(self, key: str, messages: list[Message], tools: list[Tool]) -> None:
        """Tools that the model never sees are a mistake in the config. That ends the run, not one episode."""
        if not tools or self.chat.template.shows_tools or describes_tools(messages, tools):
            return
        if self.config.data.strict:
            raise InputError(f"{key}: has tools, but {IGNORED_TOOLS}")
        self.warn_once("tools", f"{key} has tools, but {IGNORED_TOOLS}")

    async def grade(self, prompt: Prompt, turn: GradedTurn, response_tokens: int, truncated: bool) -> Score:
        """By the reward function alone; 0 if there is none."""
        if self._graders is None:
            return Score()
        if self.config.reward.function in BUILTIN_REWARDS:
            # With the tags that decoding hides, and the one that the template wrote.
            solution = opened_thinking(turn.prompt_end) + turn.completion.text(self.chat.decode_with_tags)
        else:
            solution = self.text(turn.completion)
        row, facts = turn.row, {"truncated": truncated, "response_tokens": response_tokens}
        prompt_text = self.chat.decode(row.prompt_ids, special=True)
        request = RewardRequest(
            data_source=prompt.data_source,
            solution_str=solution,
            ground_truth=prompt.ground_truth,
            extra_info=prompt.extra_info | facts,
            messages=turn.messages,
            prompt_text=prompt_text,
            tokens=row.ids,
            response_mask=row.response_mask,
            prompt_index=prompt.index,
        )
        return await self._graders.grade(request)
