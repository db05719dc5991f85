"""Turns a request's stored images into a tower's inputs, exactly as the trainer does.

SGLang's own processors write an image's placeholders themselves, and take every placeholder id for an image,
even one that the model has sampled. These get ids that are already expanded, and each image's span in them.
"""

import asyncio
import hashlib
import itertools
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import Modality, MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.models.qwen3_5 import Qwen3_5ForConditionalGeneration, Qwen3_5MoeForConditionalGeneration
from sglang.srt.models.qwen3_vl import Qwen3VLForConditionalGeneration
from sglang.srt.models.qwen3_vl_moe import Qwen3VLMoeForConditionalGeneration
from sglang.srt.multimodal.processors import qwen_vl
from sglang.srt.multimodal.processors.base_processor import BaseMultimodalProcessor
from sglang.srt.runtime_context import get_model

from megarl.chat.images import open_image
from megarl.chat.processor import load_processor, process_image
from megarl.engines.images import ImageSpan, read_image_data
from megarl.engines.sglang_models.smolvlm import Idefics3ForConditionalGeneration
from megarl.models.vision.vision import ImageInputs


class _StoredImages(BaseMultimodalProcessor):
    models: tuple[type, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trainers_processor = load_processor(Path(get_model().model_path), self.image_config)

    async def process_mm_data_async(
        self, image_data: list[str], input_text: list[int], *_: Any, **__: Any
    ) -> MultimodalProcessorOutput:
        """`input_text` is the request's ids."""
        images = [read_image_data(entry) for entry in image_data]
        inputs = await asyncio.gather(*(self._inputs(image.path) for image in images))
        items = []
        for image, of_image in zip(images, inputs, strict=True):
            items += self._items(image, of_image, input_text)
        placeholder = self.hf_config.image_token_id
        return MultimodalProcessorOutput(input_ids=list(input_text), mm_items=items, im_token_id=placeholder)

    @abstractmethod
    def _parts(self, inputs: ImageInputs) -> list[tuple[int, MultimodalDataItem]]:
        """Returns the parts of an image that the tower encodes on their own, each with its token count."""

    async def _inputs(self, path: str) -> ImageInputs:
        def process() -> ImageInputs:
            return process_image(self._trainers_processor, open_image(path))

        loop = asyncio.get_running_loop()
        found = await self.mm_preprocess_cache.get_or_compute(
            path, lambda: loop.run_in_executor(self.io_executor, process)
        )
        return found.value

    def _items(self, image: ImageSpan, inputs: ImageInputs, ids: list[int]) -> list[MultimodalDataItem]:
        """Gives each part of the image one run of placeholders within its span."""
        parts = self._parts(inputs)
        runs = _runs_of(self.hf_config.image_token_id, ids, image.start, image.stop)
        needed, given = [tokens for tokens, _ in parts], [len(run) for run in runs]
        if needed != given:
            raise ValueError(f"the image {image.path} needs runs of {needed} placeholders, and has {given}")
        for number, ((_, item), run) in enumerate(zip(parts, runs, strict=True)):
            item.offsets = [(run[0], run[-1])]
            # SGLang's caches know a part by this. A stored image's path holds a hash of its pixels.
            item.set_identity(hashlib.sha256(f"{number} {image.path}".encode()).digest())
        return [item for _, item in parts]


class SmolVlmImages(_StoredImages):
    models = (Idefics3ForConditionalGeneration,)

    def _parts(self, inputs: ImageInputs) -> list[tuple[int, MultimodalDataItem]]:
        tiles = inputs["pixel_values"][0]
        token_side = self.hf_config.vision_config.patch_size * self.hf_config.scale_factor
        tokens = (tiles.shape[-2] // token_side) * (tiles.shape[-1] // token_side)
        # A view would take all the tiles along when it is pickled.
        return [(tokens, MultimodalDataItem(modality=Modality.IMAGE, feature=tile.clone())) for tile in tiles]


class QwenImages(_StoredImages, qwen_vl.QwenVLImageProcessor):
    models = (
        Qwen3VLForConditionalGeneration,
        Qwen3VLMoeForConditionalGeneration,
        Qwen3_5ForConditionalGeneration,
        Qwen3_5MoeForConditionalGeneration,
    )

    async def process_mm_data_async(self, *args: Any, **kwargs: Any) -> MultimodalProcessorOutput:
        output = await super().process_mm_data_async(*args, **kwargs)
        positions, output.mrope_position_delta = self._compute_image_only_mrope_positions_from_offsets(
            len(output.input_ids), output.mm_items, torch.long, torch.device("cpu")
        )
        output.mrope_positions = positions.squeeze(1)
        return output

    def _parts(self, inputs: ImageInputs) -> list[tuple[int, MultimodalDataItem]]:
        patches = inputs["pixel_values"]
        item = MultimodalDataItem(modality=Modality.IMAGE, feature=patches)
        item.image_grid_thw = inputs["image_grid_thw"]
        return [(len(patches) // self.spatial_merge_size**2, item)]


def _runs_of(token: int, ids: list[int], start: int, stop: int) -> list[list[int]]:
    """Returns the indices of each unbroken run of `token` in `ids[start:stop]`."""
    runs = itertools.groupby(range(start, stop), key=lambda index: ids[index] == token)
    return [list(run) for is_token, run in runs if is_token]
