"""One node's download of the model."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Fetched:
    size: int  # in bytes, so far
    folder: Path | None  # once all is there


class Download:
    """It runs on a thread of the node's host."""

    def __init__(self, path: str, weights: bool) -> None:
        self._bars: list[Any] = []
        self._folder = ThreadPoolExecutor(1).submit(self._fetch, path, weights)

    def wait(self, seconds: float) -> Fetched:
        done, _ = wait([self._folder], seconds)
        # The hub has a bar for the bytes received and one for those written.
        size = max((int(bar.n) for bar in self._bars if bar.unit == "B"), default=0)
        return Fetched(size, self._folder.result() if done else None)

    def _fetch(self, path: str, weights: bool) -> Path:
        if Path(path).is_dir():
            return Path(path)
        from tqdm import tqdm

        from megarl.models.model_folder import model_folder

        bars = self._bars

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": False})
                bars.append(self)

            def display(self, *_: Any, **__: Any) -> None:
                """The controller does."""

        return model_folder(path, weights=weights, progress_bar=Bar)
