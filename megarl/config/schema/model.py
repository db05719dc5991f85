"""The section `model`: which model is trained."""

from typing import Annotated, Any, Literal

from pydantic import PrivateAttr

from megarl.config.schema.section import PathOrName, Plugin, Resume, Section, Trait


class ModelConfig(Section):
    path: PathOrName | None = None
    """The model to start from: a Hugging Face folder, or a name on the hub."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """The type of weights and activations, in trainers and engines. Master weights and gradients are always
    float32."""
    dimensions: Annotated[dict[str, dict[str, Any]], Resume.FREE, Trait.NO_SECRETS] = {}
    """The contents of models' `config.json` files, by hub name, so that `megarl plan` needs no hub."""
    overrides: Annotated[dict[str, Any], Trait.NO_SECRETS] = {}
    """Fields that replace those of `config.json` in trainers, engines and exports, such as `rope_scaling`."""
    family: Plugin | None = None
    """Your own model family, as `module:Class` or `file.py:Class`. If unset, `model_type` in `config.json`
    chooses a built-in one."""
    train_vision: bool = False
    """Whether the vision tower trains too, in the actor and the critic."""
    processor: Annotated[dict[str, Any] | None, Resume.ADJUSTABLE, Trait.NO_SECRETS] = {}
    """Settings that replace those of the model's image processor, such as `max_pixels`. With `null`, the
    model takes no images and its tower is not loaded."""

    _section: str = PrivateAttr(default="model")

    @property
    def section(self) -> str:
        """The section that sets `overrides` and `family`, for errors: `model`, `teacher` or `reference`."""
        return self._section

    def in_section(self, section: str) -> "ModelConfig":
        copy = self.model_copy()
        copy._section = section
        return copy
