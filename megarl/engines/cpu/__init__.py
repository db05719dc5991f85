"""An SGLang platform plugin with which the stock wheel serves on a CPU, for the demo and the tests.

SGLang imports this file in each of its processes, on GPU hosts too, so it must stay light.
"""

import os

PLATFORM = "megarl_cpu"


def is_selected() -> bool:
    return os.environ.get("SGLANG_PLATFORM") == PLATFORM


def activate() -> str | None:
    """The entry point. SGLang calls every installed plugin, so this one answers only if it is named."""
    if not is_selected():
        return None
    return "megarl.engines.cpu.platform.CpuPlatform"
