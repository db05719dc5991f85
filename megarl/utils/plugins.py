"""Loads a user's function or class from `module:name` or `file.py:name`."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.errors import InputError, suggest


def load_plugin(key: str, spec: str, builtins: Mapping[str, Any] | None = None) -> Any:
    """Returns the function or class that `spec` names. `key` is the config key that errors name."""
    builtins = builtins or {}
    if spec in builtins:
        return builtins[spec]
    source, _, name = spec.rpartition(":")
    if not source or not name:
        choices = ", ".join([*builtins, "module:name"])
        raise InputError(f"{key}: {spec!r} is not {choices} or file.py:name{suggest(spec, builtins)}")
    if "" not in sys.path:
        sys.path.append("")  # a module in the working directory, as `python -m` would find it
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: cannot import {source}: {type(error).__name__}: {error}") from error
    plugin = getattr(module, name, None)
    if not callable(plugin):
        raise InputError(f"{key}: {source} has no function or class {name!r}{suggest(name, dir(module))}")
    return plugin


def signature_of(key: str, function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature of the plug-in that the config key `key` names."""
    try:
        return inspect.signature(function)
    except ValueError as error:
        raise InputError(f"{key}: {error}") from error


def takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def call_error(signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> str:
    """Returns why a call with these arguments would fail, or "" if they fit the signature."""
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        return str(error)
    return ""


@functools.cache
def _import_file(path: Path) -> ModuleType:
    path = path.resolve(strict=True)
    name = f"megarl_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # the file may import its neighbours
    spec.loader.exec_module(module)
    return module
