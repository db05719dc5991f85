"""Decides whether a task can take images, and where it stores them."""

from pathlib import Path

from megarl.chat.images import ImageStore
from megarl.chat.placeholders import ImageSupport
from megarl.chat.processor import has_processor
from megarl.config import Config
from megarl.config.schema.model import ModelConfig
from megarl.engines.images import why_servers_take_no_images
from megarl.models.hf_config import read_architecture


def read_image_support(folder: Path, model: ModelConfig) -> ImageSupport | None:
    """Returns None for a model that takes only text."""
    vision = read_architecture(folder, model).vision if has_processor(folder) else None
    return ImageSupport(vision.image_token, model.processor) if vision else None


def images_folder(run: Path) -> Path:
    return run / "images"


def open_image_store(config: Config, support: ImageSupport | None, refusal: str = "") -> ImageStore:
    """`config` is a task's. `refusal` is a reason to refuse images that only the caller knows of."""
    folder = images_folder(Path(config.run.dir)) if config.run.dir else None
    return ImageStore(folder, config.data.max_image_pixels, _why_refused(config, support) or refusal)


def _why_refused(config: Config, support: ImageSupport | None) -> str:
    if config.model.processor is None:
        return "model.processor is null, so the model takes only text"
    if support is None:
        return (
            f"the model in {config.model.path} takes only text, "
            "as its family has no vision tower in megarl, or its folder no image processor"
        )
    if not config.data.chat_template:
        return "data.chat_template is off, and only a template can place an image"
    if config.reward.function == "reward_model":
        return "the reward_model reward reads only text"
    if config.run.dir is None:
        return "run.dir is not set, and images need a folder that all nodes share"
    return why_servers_take_no_images(config) or ""
