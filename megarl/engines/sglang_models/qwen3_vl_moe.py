"""Qwen3-VL MoE with any number of deepstack features, as in preflight. SGLang's own takes only three."""

from typing import Any

from sglang.srt.models import qwen3_vl_moe


class Qwen3VLMoeForConditionalGeneration(qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        self.model.deepstack_embed_to_decoder_layer = range(self.num_deepstack_embeddings)


EntryClass = Qwen3VLMoeForConditionalGeneration
