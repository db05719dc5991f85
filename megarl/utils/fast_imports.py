"""Shortens the import of torch, transformers, Megatron and SGLang, which is most of a run's start-up.

This changes the whole process, so only megarl's own entry points call it.
"""

import csv
import gc
import importlib.metadata
import inspect
import sys

_ALLOCATIONS_WHILE_IMPORTING = 200_000  # between two garbage collections; Python's default is 700


def speed_up_imports() -> None:
    gc.callbacks.append(_CollectRarelyWhileImporting())
    importlib.metadata.packages_distributions = packages_distributions  # transformers calls it on import


class _CollectRarelyWhileImporting:
    """Imports make a million objects that stay, which the garbage collector would scan again and again.

    The usual threshold is back after the first collection before which no module was imported.
    """

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        self._usual_threshold = gc.get_threshold()[0]

    def __call__(self, phase: str, _: dict[str, int]) -> None:
        if phase != "stop":
            return
        if len(sys.modules) > self._modules:
            gc.set_threshold(_ALLOCATIONS_WHILE_IMPORTING)
        elif gc.get_threshold()[0] == _ALLOCATIONS_WHILE_IMPORTING:  # else someone has set their own
            gc.set_threshold(self._usual_threshold)
        self._modules = len(sys.modules)


def packages_distributions() -> dict[str, list[str]]:
    """Maps import names to distributions. Python's own also checks that every installed file exists."""
    distributions: dict[str, list[str]] = {}
    for distribution in importlib.metadata.distributions():
        name = distribution.name
        for package in _top_level_packages(distribution):
            distributions.setdefault(package, []).append(name)
    return distributions


def _top_level_packages(distribution: importlib.metadata.Distribution) -> list[str]:
    if declared := distribution.read_text("top_level.txt"):
        return declared.split()
    paths = [row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row]
    names = {path.partition("/")[0] if "/" in path else inspect.getmodulename(path) for path in paths}
    return [name for name in names if name and "." not in name]
