"""Finds where a response ends, in the cases in which the engine does not.

`old` are the tokens that a response had before an abort, and `new` those of the request that continued it.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Ending(NamedTuple):
    tokens: int  # how many of the new tokens the response keeps
    stop_string: str | None = None
    truncated: bool = False


@dataclass(frozen=True)
class EndingFinder:
    stops: Sequence[str]
    stop_token_ids: Collection[int]
    detokenize: Callable[[list[list[int]]], Awaitable[list[str]]]

    async def across_parts(self, old: list[int], new: list[int]) -> Ending | None:
        """Finds a stop string that begins in the old tokens and ends in the new ones.

        The engine misses such a string, since it looks only at what it samples in one request.
        """
        return await self._first_stop(old, new[: self._longest_stop]) if old else None

    async def after_drafts(self, old: list[int], reply: dict[str, Any], room: int) -> Ending | None:
        """Finds the token at which plain decoding would have ended, if it had `room` for so many more.

        A verification yields several tokens. Among them the engine prefers any stop string to an earlier
        EOS, and the first of its list to the first in the text. After an abort it checks none of them.
        """
        meta, sampled = reply["meta_info"], reply["output_ids"]
        new = sampled[:room]
        eos = next((count for count, token in enumerate(new, 1) if token in self.stop_token_ids), None)
        new = new[:eos]
        if ending := await self.across_parts(old, new):
            return ending
        # The histogram has an entry for each number of tokens up to the most that a verification yielded.
        checked = max(0, len(sampled) - len(meta.get("spec_correct_drafts_histogram", [0])))
        if ending := await self._first_stop(old + new[:checked], new[checked:]):
            return ending._replace(tokens=checked + ending.tokens)
        if eos:
            return Ending(eos)
        if len(new) == room and meta["finish_reason"]["type"] == "abort":
            return Ending(room, truncated=True)
        return None

    @property
    def _longest_stop(self) -> int:
        """The most tokens that a stop string can have, since a token has at least one byte."""
        return max((len(stop.encode()) for stop in self.stops), default=0)

    async def _first_stop(self, before: list[int], tokens: list[int]) -> Ending | None:
        if not (tokens and self.stops):
            return None
        windows = [before[-self._longest_stop :] + tokens[:count] for count in range(1, len(tokens) + 1)]
        for count, text in enumerate(await self.detokenize(windows), 1):
            for stop in self.stops:
                if stop in text:
                    return Ending(count, stop)
        return None
