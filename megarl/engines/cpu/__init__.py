"""The entry point of the SGLang platform plugin that serves on a plain CPU."""

import os

PLATFORM = "megarl_cpu"


def activate() -> str | None:
    # SGLang calls every installed plugin, on GPU hosts too: answer only when asked for by name.
    return (
        "megarl.engines.cpu.platform.CpuPlatform" if os.environ.get("SGLANG_PLATFORM") == PLATFORM else None
    )
