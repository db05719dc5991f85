"""Runs SGLang's server without showing its API key or other secrets in `ps` or in the logs.

Usage: `python -m megarl.engines.launcher SGLANG_ARGS...`, with the key in MEGARL_ENGINE_KEY.
"""

import gc
import json
import logging
import multiprocessing
import os
import runpy
import sys
from typing import Any

from megarl.engines import cpu, model_lookup
from megarl.utils.credentials import redact
from megarl.utils.env_references import resolve_references
from megarl.utils.fast_imports import speed_up_imports

KEY_VARIABLE = "MEGARL_ENGINE_KEY"
FORK_VARIABLE = "MEGARL_ENGINE_FORKS"


def _hide_in_logs(key: str) -> None:
    make_record = logging.getLogRecordFactory()

    def make_clean_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if isinstance(record.msg, str):  # SGLang logs all of its arguments
            record.msg = redact(record.msg.replace(key, "<hidden>"))
        return record

    logging.setLogRecordFactory(make_clean_record)


def resolve_arguments(arguments: list[str]) -> list[str]:
    """Replaces each `${oc.env:NAME}` of `rollout.sglang` here, on the engine's node, unseen by `ps`."""
    key = "rollout.sglang"
    resolved = []
    for argument in arguments:
        if not argument.startswith("--"):  # an item of the last option's list
            resolved.append(resolve_references(argument, key))
            continue
        option, equals, text = argument.partition("=")
        name = option.removeprefix("--").replace("-", "_")
        try:
            value = json.loads(text) if text.startswith("{") else text
        except ValueError:
            value = text
        resolved_value = resolve_references({name: value}, key)[name]
        if resolved_value != value:
            text = resolved_value if isinstance(resolved_value, str) else json.dumps(resolved_value)
        resolved.append(f"{option}{equals}{text}")
    return resolved


def prepare_imports() -> None:
    """Hides the libraries that SGLang can do without. This must come before SGLang's import."""
    # SGLang's debugging tools import Megatron if they can, and fail with any library that it fails to load.
    hidden = ["megatron"]
    if cpu.is_selected():
        hidden += ["cutlass", "flashinfer"]  # GPU kernels, which take seconds to import
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    speed_up_imports()


def _fork_children() -> None:
    """Makes SGLang fork its children, for an engine on a CPU.

    It spawns them for CUDA's sake, and each then spends half a minute on imports.
    """
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    os.register_at_fork(before=gc.freeze)  # a child's first collection would copy the parent's memory


def _import_only_served_model(arguments: list[str]) -> None:
    for argument in arguments:
        option, _, folder = argument.partition("=")
        if option == "--model-path":
            os.environ[model_lookup.MODEL_VARIABLE] = folder
            os.environ.setdefault("SGLANG_EXTERNAL_MODEL_PACKAGE", model_lookup.__name__)


if __name__ in ("__main__", "__mp_main__"):  # the latter in each process that SGLang spawns
    prepare_imports()

if __name__ == "__main__":
    _hide_in_logs(os.environ[KEY_VARIABLE])
    if os.environ.get(FORK_VARIABLE) == "1":
        _fork_children()
    sys.argv[1:] = resolve_arguments(sys.argv[1:])
    _import_only_served_model(sys.argv[1:])
    sys.argv.append(f"--api-key={os.environ.pop(KEY_VARIABLE)}")
    runpy.run_module("sglang.launch_server", run_name="__main__")
