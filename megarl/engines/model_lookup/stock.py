"""Offers SGLang those of its own model classes that the served model's config.json names."""

import importlib
import os
from pathlib import Path

import sglang

from megarl.engines.model_lookup import MODEL_VARIABLE
from megarl.models.model_folder import read_config


def _find_classes(architectures: list[str]) -> list[type]:
    classes: list[type] = []
    for file in Path(sglang.__path__[0], "srt", "models").glob("*.py"):
        source = file.read_text(encoding="utf-8")
        if any(f"\nclass {name}(" in source for name in architectures):
            entry = getattr(importlib.import_module(f"sglang.srt.models.{file.stem}"), "EntryClass", [])
            classes += entry if isinstance(entry, list) else [entry]
    return classes


EntryClass = _find_classes(read_config(Path(os.environ[MODEL_VARIABLE])).get("architectures") or [])
