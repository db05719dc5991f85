"""Loads a model's processor: transformers' code that resizes an image and writes its placeholder tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megarl.errors import InputError, suggest

_FILES = ("processor_config.json", "preprocessor_config.json")


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


def load_processor(folder: Path, settings: Mapping[str, Any] | None) -> Any:
    """`settings` is `model.processor`."""
    from transformers import AutoProcessor

    settings = settings or {}
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False, **settings)
        known = {*processor.to_dict(), *processor.image_processor.valid_kwargs.__annotations__}
    except Exception as error:  # transformers raises exception types of its own
        cause = " ".join(str(error).split())
        raise InputError(f"model.path: cannot load an image processor from {folder}: {cause}") from None
    for name in sorted(settings.keys() - known):  # transformers would silently ignore it
        raise InputError(f"model.processor.{name}: is not a setting of the processor{suggest(name, known)}")
    return processor


def process_image(processor: Any, image: Any) -> dict[str, Any]:
    """Returns the vision tower's inputs for one of Pillow's images, as tensors on the CPU."""
    return dict(processor.image_processor(images=[image], return_tensors="pt"))


def save_processor_settings(folder: Path, settings: Mapping[str, Any]) -> None:
    """Writes `model.processor` into the folder's own files."""
    processor = load_processor(folder, settings)
    for part, name in zip((processor, processor.image_processor), _FILES, strict=True):
        part.to_json_file(folder / name)
