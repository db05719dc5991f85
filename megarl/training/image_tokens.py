"""Finds which tokens of a micro-batch are an image's, and gives every token its positions on three axes.

Under M-RoPE a token of text has the same position on all three. An image's tokens share one time, and add
their row and column to it. Here an image of 2 x 3 tokens has one token of text on either side:

    time     0  1 1 1 1 1 1  4
    height   0  1 1 1 2 2 2  4
    width    0  1 2 3 1 2 3  4
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.errors import InputError
from megarl.models.vision.vision import ImageLayout

# The columns of a token's labels. `IMAGE` numbers the micro-batch's distinct images, and is -1 for text.
# `FEATURE` numbers the tokens of one image.
IMAGE, FEATURE, TIME, HEIGHT, WIDTH = range(5)
POSITIONS = slice(TIME, WIDTH + 1)


@dataclass(frozen=True)
class ImageTokens:
    paths: list[str]  # the distinct images
    counts: list[int]  # how many tokens each takes
    labels: list[Tensor]  # for each row, `[tokens, 5]`

    @staticmethod
    def of(batch: Batch, placeholder: int, layouts: Mapping[str, ImageLayout]) -> "ImageTokens":
        """`layouts` has each distinct image of the batch."""
        numbers = {path: number for number, path in enumerate(layouts)}
        labels = []
        rows = zip(
            batch.prompt_ids.rows(), batch.response_ids.rows(), batch.response_mask.rows(), strict=True
        )
        for (prompt, response, mask), paths, spans in zip(rows, batch.images, batch.image_spans, strict=True):
            is_placeholder = torch.cat([prompt, response]) == placeholder
            if not spans:
                is_placeholder[len(prompt) :] &= ~mask
            places = _places(is_placeholder, [(path, layouts[path].tokens) for path in paths], spans)
            images = [(numbers[path], layouts[path], own) for path, own in zip(paths, places, strict=True)]
            labels.append(_labels(len(is_placeholder), images))
        return ImageTokens(list(layouts), [layout.tokens for layout in layouts.values()], labels)


def _places(
    is_placeholder: Tensor, images: list[tuple[str, int]], spans: tuple[tuple[int, int], ...]
) -> Iterator[Tensor]:
    """Yields the indices of each image's placeholders in a row. `images` are paths with token counts."""
    placeholders = is_placeholder.nonzero().flatten()
    if spans:
        for (path, count), (start, stop) in zip(images, spans, strict=True):
            own = placeholders[(start <= placeholders) & (placeholders < stop)]
            _check_count(path, count, len(own))
            yield own
    elif images:
        paths, counts = zip(*images, strict=True)
        _check_count(" and ".join(paths), sum(counts), len(placeholders))
        yield from placeholders.split(list(counts))


def _check_count(name: str, needed: int, found: int) -> None:
    if needed != found:
        raise InputError(
            f"model.processor: makes {needed} tokens of {name}, but its row has {found} placeholders; "
            "the row was tokenised for another model, or with other settings"
        )


def _labels(length: int, images: list[tuple[int, ImageLayout, Tensor]]) -> Tensor:
    labels = torch.zeros(length, 5, dtype=torch.int64)
    labels[:, IMAGE] = -1
    steps = torch.ones(length, dtype=torch.int64)  # from each token's time to the next one's
    for number, layout, places in images:
        features = torch.arange(layout.tokens)
        labels[places, IMAGE] = number
        labels[places, FEATURE] = features
        if layout.grid:
            _, columns = layout.grid
            labels[places, HEIGHT] = features // columns
            labels[places, WIDTH] = features % columns
            steps[places] = 0
            steps[places[-1]] = max(layout.grid)
    labels[:, POSITIONS] += (steps.cumsum(0) - steps)[:, None]
    return labels
