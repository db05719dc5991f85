"""The generated task `circles`, which asks how many circles a picture has."""

import io
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw

_QUESTION = "<image>How many circles are there?\nGive a very brief answer."
_COUNTS = range(1, 5)
_ROWS_PER_COUNT = {"train": 100, "validation": 16}
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")
_CELLS_PER_SIDE = 3
_CELL, _MARGIN, _DIAMETERS = 84, 4, range(56, 73)  # in pixels


@dataclass(frozen=True)
class CountingCircles:
    """All rows have the same text, and all counts are equally frequent. So without looking, 25% are right."""

    shuffled: bool = False  # gives the pictures to the rows at random, as a control

    def rows(self, split: str) -> Iterator[dict[str, Any]]:
        rng = random.Random(f"circles {split}")
        counts = [*_COUNTS] * _ROWS_PER_COUNT[split]
        pictures = [_picture(count, rng) for count in counts]
        if self.shuffled:
            rng.shuffle(pictures)
        for count, picture in zip(counts, pictures, strict=True):
            yield {"prompt": _QUESTION, "images": [picture], "answer": str(count)}


def _picture(count: int, rng: random.Random) -> bytes:
    """Returns a PNG file. Each circle lies in its own cell of a grid, so that none overlap."""
    picture = Image.new("RGB", (_CELL * _CELLS_PER_SIDE,) * 2, "white")
    canvas = ImageDraw.Draw(picture)
    cells = list(itertools.product(range(_CELLS_PER_SIDE), repeat=2))
    for cell in rng.sample(cells, count):
        diameter = rng.choice(_DIAMETERS)
        left, top = (_CELL * index + rng.randint(_MARGIN, _CELL - _MARGIN - diameter) for index in cell)
        canvas.ellipse((left, top, left + diameter, top + diameter), fill=rng.choice(_COLOURS))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
