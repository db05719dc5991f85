"""The vision tower of Qwen3-VL and Qwen3.5, which takes an image of any shape whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megarl.models.parts.core import Core
from megarl.models.table import Shape
from megarl.models.vision.vision import ImageInputs, ImageLayout, TowerSizes, Vision, with_bias


class QwenVision(Vision):
    module_names = ("visual",)

    @property
    def sizes(self) -> TowerSizes:
        tower = self.config.vision_config
        return TowerSizes(tower.depth, tower.hidden_size, tower.intermediate_size, self._merge**2)

    def engine_shards(self, tp: int) -> int:
        return 1 if self.config.vision_config.num_heads % tp else tp

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        layers, hidden, width, _ = self.sizes
        yield from with_bias("visual.patch_embed.proj", hidden, *self._patch_shape)
        yield "visual.pos_embed.weight", (self.config.vision_config.num_position_embeddings, hidden)
        for number in range(layers):
            block = f"visual.blocks.{number}"
            yield from with_bias(f"{block}.norm1", hidden)
            yield from with_bias(f"{block}.norm2", hidden)
            yield from with_bias(f"{block}.attn.qkv", 3 * hidden, hidden)
            yield from with_bias(f"{block}.attn.proj", hidden, hidden)
            yield from with_bias(f"{block}.mlp.linear_fc1", width, hidden)
            yield from with_bias(f"{block}.mlp.linear_fc2", hidden, width)
        merged = hidden * self._merge**2
        norm_sizes = {"visual.merger": hidden}
        norm_sizes |= {f"visual.deepstack_merger_list.{number}": merged for number in range(self.deepstack)}
        for merger, norm_size in norm_sizes.items():
            yield from with_bias(f"{merger}.norm", norm_size)
            yield from with_bias(f"{merger}.linear_fc1", merged, merged)
            yield from with_bias(f"{merger}.linear_fc2", self.config.vision_config.out_hidden_size, merged)

    def build(self, dtype: torch.dtype) -> Sequence[torch.nn.Module]:
        from transformers import AutoModel

        return [AutoModel.from_config(self.config.vision_config, dtype=dtype, attn_implementation="sdpa")]

    def layout(self, inputs: ImageInputs) -> ImageLayout:
        rows, columns = (inputs["image_grid_thw"][0, 1:] // self._merge).tolist()
        return ImageLayout(rows * columns, (rows, columns))

    def smallest_image(self) -> ImageInputs:
        return {
            "pixel_values": torch.zeros(self._merge**2, *self._patch_shape).flatten(1),
            "image_grid_thw": torch.tensor([[1, self._merge, self._merge]]),
        }

    def encode(
        self, tower: Any, images: Sequence[ImageInputs], to_device: Callable[[Tensor], Tensor]
    ) -> Tensor:
        patches = torch.cat([image["pixel_values"].to(tower.visual.dtype) for image in images])
        grids = torch.cat([image["image_grid_thw"] for image in images])
        # Every layer reads these bounds, so on a GPU each would wait for the layer before it.
        bounds = torch.nn.functional.pad(grids.prod(1).cumsum(0), (1, 0))
        output = tower.visual(to_device(patches), grid_thw=to_device(grids), cu_seqlens=bounds)
        deepstack = output.deepstack_features if self.deepstack else []
        return torch.stack([output.pooler_output, *deepstack], dim=1)

    @property
    def _merge(self) -> int:
        return self.config.vision_config.spatial_merge_size

    @property
    def _patch_shape(self) -> Shape:
        tower = self.config.vision_config
        return tower.in_channels, tower.temporal_patch_size, tower.patch_size, tower.patch_size


class DeepstackVision(QwenVision):
    """Qwen3-VL's tower, which also gives features from some of its inner layers."""

    @property
    def deepstack(self) -> int:
        return len(self.config.vision_config.deepstack_visual_indexes)


def with_three_axes(core: Core, text: Any, default_sections: Sequence[int]) -> Core:
    """Applies interleaved M-RoPE, in which the frequencies take turns at time, height and width."""
    sections = text.rope_parameters.get("mrope_section", default_sections)
    pairs = range(len(core.rope.frequencies))
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)
    return replace(core, rope=replace(core.rope, axes=axes))


def shrink_tower(shrunk: dict[str, Any], default_rotary_factor: float) -> dict[str, Any]:
    """Fits the tower and M-RoPE of a config.json to its language model, which is already tiny."""
    text = shrunk.get("text_config") or shrunk
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if "mrope_section" in rope:
        pairs = int(text["head_dim"] * rope.get("partial_rotary_factor", default_rotary_factor)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    if text is not shrunk:
        tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4}
        tower |= {"out_hidden_size": text["hidden_size"]}
        shrunk["vision_config"] = (shrunk.get("vision_config") or {}) | tower
    return shrunk
