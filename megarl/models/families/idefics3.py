"""SmolVLM and Idefics3: a Llama, and a SigLIP tower that takes an image as square tiles."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.families.llama import Llama
from megarl.models.table import Shape
from megarl.models.vision.vision import ImageInputs, ImageLayout, TowerSizes, Vision, with_bias


class Idefics3Vision(Vision):
    module_names = ("vision_model", "connector")

    @property
    def sizes(self) -> TowerSizes:
        tower = self.config.vision_config
        return TowerSizes(
            tower.num_hidden_layers, tower.hidden_size, tower.intermediate_size, self.config.scale_factor**2
        )

    def tensors(self) -> Iterator[tuple[str, Shape]]:
        tower = self.config.vision_config
        layers, hidden, width, patches_per_token = self.sizes
        patch = (tower.num_channels, tower.patch_size, tower.patch_size)
        yield from with_bias("vision_model.embeddings.patch_embedding", hidden, *patch)
        positions = (tower.image_size // tower.patch_size) ** 2
        yield "vision_model.embeddings.position_embedding.weight", (positions, hidden)
        for number in range(layers):
            layer = f"vision_model.encoder.layers.{number}"
            for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
                yield from with_bias(f"{layer}.self_attn.{name}", hidden, hidden)
            yield from with_bias(f"{layer}.layer_norm1", hidden)
            yield from with_bias(f"{layer}.layer_norm2", hidden)
            yield from with_bias(f"{layer}.mlp.fc1", width, hidden)
            yield from with_bias(f"{layer}.mlp.fc2", hidden, width)
        yield from with_bias("vision_model.post_layernorm", hidden)
        projection = (self.config.text_config.hidden_size, hidden * patches_per_token)
        yield "connector.modality_projection.proj.weight", projection

    def build(self, dtype: torch.dtype) -> Sequence[torch.nn.Module]:
        from transformers import AutoModel
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        tower = AutoModel.from_config(self.config.vision_config, dtype=dtype, attn_implementation="sdpa")
        connector: torch.nn.Module = Idefics3Connector(self.config)
        return [tower, connector.to(dtype)]

    def layout(self, inputs: ImageInputs) -> ImageLayout:
        _, tiles, _, height, width = inputs["pixel_values"].shape
        return ImageLayout(tiles * (height // self._token_side) * (width // self._token_side))

    def smallest_image(self) -> ImageInputs:
        channels = self.config.vision_config.num_channels
        return {"pixel_values": torch.zeros(1, 1, channels, self._token_side, self._token_side)}

    def encode(
        self, tower: Any, images: Sequence[ImageInputs], to_device: Callable[[Tensor], Tensor]
    ) -> Tensor:
        # The processor gives all tiles one size, so none is padded and no mask is needed.
        tiles = torch.cat([image["pixel_values"][0].to(tower.vision_model.dtype) for image in images])
        features = tower.connector(tower.vision_model(to_device(tiles)).last_hidden_state)
        return features.flatten(0, 1)[:, None]

    @property
    def _token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.config.vision_config.patch_size * self.config.scale_factor


class Idefics3(Llama):
    only = Llama.only | {"model_type": ("llama",)}

    def describe(self, config: Any) -> Architecture:
        if config.vision_config.attention_dropout:
            raise ValueError("vision_config.attention_dropout must be 0")
        vision = Idefics3Vision(config)
        return replace(
            super().describe(config.text_config),
            tied=bool(config.tie_word_embeddings),
            prefix="model.text_model.",
            kept=vision.prefixes,
            vision=vision,
        )

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        shrunk = super().shrink(config_json)
        tower = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        shrunk["vision_config"] = (shrunk.get("vision_config") or {}) | tower
        return shrunk
