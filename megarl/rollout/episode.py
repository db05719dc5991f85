"""What every kind of episode has: a runner, a budget of turns and tokens, and a result."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from megarl.data.prompt import Prompt
from megarl.engines.completion import Completion, Generate
from megarl.rewards.score import Score
from megarl.rollout.transcript import Transcript

_UNGRADED = Score(math.nan)
_ZERO = Score()


@dataclass(frozen=True)
class GradedTurn:
    """The model's last turn in an episode, which is the one that the reward function grades."""

    messages: list[Any]  # all that precede the turn, as the reward function gets them
    prompt_end: str  # see `RolloutContext.prompt_end`
    completion: Completion
    row: Transcript


@dataclass(frozen=True)
class EpisodeResult:
    rows: list[Transcript]
    score: Score = _UNGRADED
    truncated: bool = False  # it ended on a length limit
    text: str | None = None  # the response of a single-turn episode; otherwise, each row is decoded
    skipped: bool = False  # nothing was sampled, because the prompt is too long or its loss multiplier is 0
    graded_turn: GradedTurn | None = None  # None if it failed, or if an agent returned its own score
    # The rest is only for an environment or agent.
    turns: int = 0  # the model's turns that it received
    cut_turns: int = 0  # those of them that a length limit cut, and that the agent went on from
    out_of_turns: bool = False  # it would have gone on, but `rollout.max_turns` allowed no further turn
    own_score: Score = _ZERO  # with a `graded_turn`, the part of `score` that is not the reward function's


# Adds the reward function's score, unless that function takes whole groups and so must wait for the others.
type Grade = Callable[[EpisodeResult], Awaitable[EpisodeResult]]


class EpisodeRunner(Protocol):
    """Runs the episodes of one task, many at a time."""

    async def run_episode(
        self, prompt: Prompt, prompt_ids: list[int], generate: Generate, grade: Grade
    ) -> EpisodeResult:
        """`prompt_ids` is empty if the prompt is too long. An environment or agent may still shorten it."""

    async def wait_until_ready(self) -> None:
        """Raises if the user's code cannot be loaded."""

    async def close(self) -> None: ...


class EpisodeBudget:
    """The turns (`rollout.max_turns`) and tokens (`rollout.max_new_tokens`) that one episode has left.

    The model's turns and the observations between them both cost tokens; the prompt does not. An agent may
    ask for several turns at once, so each turn's worst case is reserved until it is delivered or dropped.
    """

    def __init__(self, max_turns: int, max_tokens: int, max_input_tokens: int) -> None:
        self.turns_taken = 0
        self.tokens_left = max_tokens
        self._max_turns = max_turns
        self._max_input_tokens = max_input_tokens
        self._reserved_turns = 0
        self._reserved_tokens = 0

    @property
    def turns_left(self) -> int:
        return self._max_turns - self.turns_taken

    def observation_limit(self, preceding_tokens: int) -> int:
        """Returns the most tokens that the next observation may have.

        The model needs at least one token to answer, and the whole row must fit into the engine's input.
        """
        return min(self.tokens_left - 1, self._max_input_tokens - preceding_tokens)

    def spend(self, *, turns: int = 0, tokens: int) -> None:
        self.turns_taken += turns
        self.tokens_left -= tokens

    def try_reserve(self, *, turns: int = 1, tokens: int) -> bool:
        """Reserves turns and their tokens, unless they would not fit beside the earlier reservations."""
        if (
            self._reserved_turns + turns > self.turns_left
            or self._reserved_tokens + tokens > self.tokens_left
        ):
            return False
        self._reserved_turns += turns
        self._reserved_tokens += tokens
        return True

    def release(self, *, turns: int = 0, tokens: int) -> None:
        """Gives back all or part of a reservation."""
        self._reserved_turns -= turns
        self._reserved_tokens -= tokens
