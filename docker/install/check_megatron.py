"""Imports Megatron's model and optimizer, and checks that they have found the compiled libraries.

Megatron catches their ImportError, and would go on without them.
"""

import sys
from importlib.metadata import distributions

import megatron.core.models.gpt
import megatron.core.optimizer

# Only after Megatron: without a GPU, megarl hides the compiled libraries that are not yet imported.
import megarl.training.mcore.trainer  # noqa: F401
from megarl.training.mcore.megatron_config import find_platform

platform, adam = find_platform(), megatron.core.optimizer.Adam.__module__
print(f"Megatron has Transformer Engine: {platform.transformer_engine}, Apex: {platform.apex}, Adam: {adam}")
if not platform.transformer_engine or not adam.startswith("transformer_engine"):
    sys.exit("error: Megatron does not use Transformer Engine")
if any(distributions(name="apex")) and not platform.apex:
    sys.exit("error: Apex is installed, but Megatron does not use it")
