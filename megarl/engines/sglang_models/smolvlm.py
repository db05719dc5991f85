"""SmolVLM in SGLang: its own Llama, behind transformers' tower. Each of an engine's ranks holds a tower."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.managers.mm_utils import general_mm_embed_routine, pad_mm_tokens
from sglang.srt.model_loader.weight_utils import default_weight_loader
from sglang.srt.models.llama import LlamaForCausalLM
from torch import Tensor
from transformers.initialization import no_init_weights

from megarl.models.families.idefics3 import Idefics3Vision
from megarl.models.vision.vision import HF_PREFIX


class Idefics3ForConditionalGeneration(LlamaForCausalLM):
    """SGLang finds this class by its name, which is the one in config.json."""

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        super().__init__(config.text_config, quant_config, prefix)
        self._vision = Idefics3Vision(config)
        self.tower = None
        if not config.language_model_only:
            with no_init_weights():
                modules = self._vision.build(torch.get_default_dtype())
            self.tower = torch.nn.ModuleDict(dict(zip(self._vision.module_names, modules, strict=True)))

    def pad_input_ids(self, input_ids: array[int], mm_inputs: Any) -> array[int]:
        """Puts a hash of each tile in the place of its placeholders, so the prefix cache tells them apart."""
        return pad_mm_tokens(input_ids, mm_inputs)

    def get_image_feature(self, items: list[Any]) -> Tensor:
        """SGLang has moved the tiles to this rank's device."""
        tiles = [{"pixel_values": item.feature[None, None]} for item in items]
        return self._vision.encode(self.tower, tiles, to_device=lambda pixels: pixels)[:, 0]

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any, **_: Any) -> Any:
        hidden = general_mm_embed_routine(input_ids, forward_batch, self.model, self, positions=positions)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(self._load_tower(weights))

    def _load_tower(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Loads the tower's tensors as they come, and yields the others under the names of a Llama."""
        for name, tensor in weights:
            if not name.startswith(self._vision.prefixes):
                yield name.replace("model.text_model.", "model."), tensor
            elif self.tower:
                default_weight_loader(self.tower.get_parameter(name.removeprefix(HF_PREFIX)), tensor)


EntryClass = Idefics3ForConditionalGeneration
