"""Models that SGLang lacks. It imports this package's modules if SGLANG_EXTERNAL_MODEL_PACKAGE names it."""
