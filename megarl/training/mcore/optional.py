"""Keeps an optional library that cannot be imported from taking Megatron down with it."""

import importlib
import sys


def hide(module: str) -> None:
    """Importing it raises ImportError from now on, the only error that Megatron expects."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]


def hide_if_broken(module: str) -> str | None:
    """Returns what is wrong with it, if anything is."""
    try:
        importlib.import_module(module)
    except Exception as error:
        hide(module)
        return f"{type(error).__name__}: {error}"
    return None
