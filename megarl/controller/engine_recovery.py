"""Replaces engines that die or hang while the run waits for them."""

from megarl.engines.fleet import Engines
from megarl.sync.coordinator import WeightSync


class Healer:
    def __init__(self, engines: Engines, sync: WeightSync | None) -> None:
        """Without a sync, a new engine reads its weights from disk."""
        self._engines, self._sync = engines, sync

    def heal(self) -> None:
        if self._sync:
            self._sync.heal()
        elif lost := self._engines.lost():
            self._engines.replace(lost)

    def note_success(self) -> None:
        """A batch came through, so `cluster.max_restarts` counts from zero again."""
        self._engines.replacements = 0
