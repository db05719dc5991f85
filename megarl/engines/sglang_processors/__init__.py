"""Image processors that replace SGLang's own, if SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE names this package."""
