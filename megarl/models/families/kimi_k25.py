"""The language model of Kimi K2.5, which is a DeepSeek-V3."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import DeepseekV3

_TOWER = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")
_TINY_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}


class KimiK25(DeepseekV3):
    read_as = None
    only = DeepseekV3.only | {"model_type": ("deepseek_v3", "kimi_k2")}  # of the text config

    def describe(self, config: Any) -> Architecture:
        text = config.get_text_config()
        if config.tie_word_embeddings != text.tie_word_embeddings:  # SGLang reads only the second
            raise ValueError("tie_word_embeddings differs from text_config.tie_word_embeddings")
        model = replace(super().describe(text), kept=_TOWER, published_mtp=None)
        in_memory = replace(model.with_stacked_experts(), prefix="model.language_model.")
        published = replace(model, prefix="language_model.model.", head="language_model.lm_head.weight")
        # On saving, transformers renames the language model's layers along with those of the tower.
        saved = replace(published, layers_name="blocks")
        return replace(published, variants=(in_memory, saved))

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        # The published names, which transformers does not save.
        text = {"architectures": ["DeepseekV3ForCausalLM"]}
        return {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text}

    def shrink(self, config_json: dict[str, Any]) -> dict[str, Any]:
        # transformers reads the first names of the tower's sizes, and SGLang those with `vt_`.
        tower = _TINY_TOWER | {f"vt_{name}": size for name, size in _TINY_TOWER.items()}
        tower |= {"mm_hidden_size": tower["hidden_size"], "text_hidden_size": self.tiny["hidden_size"]}
        return config_json | {
            "text_config": super().shrink(config_json["text_config"]),
            "vision_config": (config_json.get("vision_config") or {}) | tower,
            "projection_hidden_size": tower["hidden_size"],
        }
