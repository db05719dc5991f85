"""Mistral."""

from dataclasses import replace
from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.families.llama import Llama, context_within_window


class Mistral(Llama):
    def describe(self, config: Any) -> Architecture:
        return replace(super().describe(config), context=context_within_window(config))
