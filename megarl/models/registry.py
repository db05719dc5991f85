"""Finds the family for the `model_type` in a model's config.json."""

import pkgutil

from megarl.errors import InputError
from megarl.models.family import Family
from megarl.utils.plugins import load_plugin

# Each value is `module:class` within `megarl.models.families`.
FAMILIES = {
    "deepseek_v3": "deepseek_v3:DeepseekV3",
    "deepseek_v32": "deepseek_v32:DeepseekV32",
    "gemma3": "gemma3:Gemma3",
    "gemma3_text": "gemma3:Gemma3",
    "gemma4": "gemma4:Gemma4",
    "glm4_moe": "glm4_moe:Glm4Moe",
    "glm4_moe_lite": "glm4_moe_lite:Glm4MoeLite",
    "glm_moe_dsa": "glm_moe_dsa:GlmMoeDsa",
    "gpt_oss": "gpt_oss:GptOss",
    "idefics3": "idefics3:Idefics3",
    "kimi_k2": "deepseek_v3:DeepseekV3",
    "kimi_k25": "kimi_k25:KimiK25",
    "llama": "llama:Llama",
    "minimax_m2": "minimax_m2:MiniMaxM2",
    "mistral": "mistral:Mistral",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_5": "qwen3_5:Qwen35",
    "qwen3_5_moe": "qwen3_5:Qwen35Moe",
    "qwen3_5_moe_text": "qwen3_5:Qwen35Moe",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_moe": "qwen3_moe:Qwen3Moe",
    "qwen3_next": "qwen3_5:Qwen3Next",
    "qwen3_vl": "qwen3_vl:Qwen3Vl",
    "qwen3_vl_moe": "qwen3_vl:Qwen3VlMoe",
}


def find_family(model_type: str, custom_family: str | None = None, key: str = "model.family") -> Family:
    """Returns the built-in family, unless `custom_family` (the value of the config's `key`) names another."""
    if custom_family is not None:
        family = load_plugin(key, custom_family)
        if not (isinstance(family, type) and issubclass(family, Family)):
            raise InputError(f"{key}: {custom_family} is not a subclass of megarl.models.family.Family")
        return family()
    if model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ValueError(f"the family {model_type!r} is not one of {known}; set {key} to use your own")
    return pkgutil.resolve_name(f"megarl.models.families.{FAMILIES[model_type]}")()
