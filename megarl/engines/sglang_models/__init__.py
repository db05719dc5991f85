"""Models for SGLang, which imports this package's modules if SGLANG_EXTERNAL_MODEL_PACKAGE names it."""

MODEL_TYPES = ("gemma4", "idefics3", "qwen3_vl_moe")
