"""GLM-4.7-Flash: DeepSeek-V3's layers, under a config of its own."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import DeepseekV3, as_deepseek_v3


class Glm4MoeLite(DeepseekV3):
    read_as = None
    tiny = DeepseekV3.tiny | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}

    def describe(self, config: Any) -> Architecture:
        model = super().describe(as_deepseek_v3(config))
        if model.published_mtp is None:
            return model
        reason = "SGLang cannot start GLM-4.7-Flash's draft model without weights"
        return replace(model, published_mtp=replace(model.published_mtp, why_no_drafts=reason))

    def sglang_fields(self, config: Any) -> dict[str, Any]:
        return {"first_k_dense_replace": as_deepseek_v3(config).first_k_dense_replace}
