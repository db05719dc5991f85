"""The `graded_turn` column: what a replay needs, beside `messages`, to grade an episode again."""

import json
import reprlib
from dataclasses import asdict, dataclass
from typing import Self

from megarl.batch.rollout_rows import to_json
from megarl.errors import InputError
from megarl.rewards.score import Score


@dataclass(frozen=True)
class StoredTurn:
    """The last turn of an episode, as a reward function gets it."""

    text: str  # the `solution_str` of a user's function
    text_with_tags: str  # that of a built-in one
    own_score: Score  # what the environment or agent adds to the function's score

    def to_json(self) -> str:
        """Leaves out what `from_json` can fill in."""
        entries: dict[str, object] = {"text": self.text}
        if self.text_with_tags != self.text:
            entries["text_with_tags"] = self.text_with_tags
        if own_score := {name: value for name, value in asdict(self.own_score).items() if value}:
            entries["own_score"] = own_score
        return to_json(entries)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            entries = json.loads(text)
            own_score = Score(**entries.get("own_score", {}))
            return cls(entries["text"], entries.get("text_with_tags", entries["text"]), own_score)
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"graded_turn must be as a run writes it, not {reprlib.repr(text)}") from None
