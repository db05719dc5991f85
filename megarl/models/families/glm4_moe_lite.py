"""GLM-4.7-Flash: DeepSeek-V3's layers, under a config of its own."""

import copy
from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    read_as = None
    tiny = DeepseekV3.tiny | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}

    def describe(self, config: Any) -> Architecture:
        as_deepseek = copy.copy(config)
        as_deepseek.first_k_dense_replace = _count_dense_layers(config)
        as_deepseek.num_mtp_layers = getattr(config, "num_nextn_predict_layers", 0)
        model = super().describe(as_deepseek)
        if model.published_mtp is None:
            return model
        reason = "SGLang cannot start GLM-4.7-Flash's draft model without weights"
        return replace(model, published_mtp=replace(model.published_mtp, why_no_drafts=reason))

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        return {"first_k_dense_replace": _count_dense_layers(config)}


def _count_dense_layers(config: Any) -> int:
    """transformers reads only `mlp_layer_types`, and SGLang only `first_k_dense_replace`."""
    layer_types = config.mlp_layer_types
    dense = getattr(config, "first_k_dense_replace", layer_types.count("dense"))
    if layer_types != ["dense"] * dense + ["sparse"] * (config.num_hidden_layers - dense):
        raise ValueError(
            f"mlp_layer_types must begin with first_k_dense_replace = {dense} dense layers, and no others"
        )
    return dense
