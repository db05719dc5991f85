"""Prompts with images for an engine, expanded by transformers' processor."""

from PIL import Image

from megarl.engines.images import ImageSpan
from tests.support import vision_models

SIZES = {"wide": (12, 8), "twin": (12, 8), "tall": (8, 20)}


def expand(model, folder, items):
    """Returns ids and spans. An item is an id, or the name of an image, which is written into `folder`."""
    ids, spans = [], []
    for item in items:
        if isinstance(item, int):
            ids.append(item)
            continue
        path = vision_models.save_image(folder / f"{item}.png", list(SIZES).index(item), *SIZES[item])
        [new] = model.processor(text=model.processor.image_token, images=[Image.open(path)])["input_ids"]
        spans.append(ImageSpan(path, len(ids), len(ids) + len(new)))
        ids += map(int, new)
    return ids, spans
