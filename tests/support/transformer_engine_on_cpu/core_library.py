"""Asks Transformer Engine's real core library whether cuDNN has an attention kernel for a shape.

The library applies its own rules and those of cuDNN's front end, for the installed cuDNN. Only the GPU and
cuDNN's last step, the search for an engine, are pretended: see `no_gpu.c`.
"""

import ctypes
import dataclasses
import enum
import functools
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import torch

_NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")


@functools.cache
def _load(installed_at):
    core = installed_at / "transformer_engine/wheel_lib/libtransformer_engine.so"
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/no_gpu.so"
        headers = [f"-I{_NVIDIA}/{package}/include" for package in ("cu13", "cudnn")]
        linking = [f"-Wl,--no-as-needed,--disable-new-dtags,-rpath,{core.parent}:{_NVIDIA}/cudnn/lib", core]
        source = Path(__file__).with_name("no_gpu.c")
        subprocess.run(["cc", "-shared", "-fPIC", *headers, source, *linking, "-o", built], check=True)
        # DEEPBIND gives our functions to the core library, which this loads, and leaves torch the real ones.
        library = ctypes.CDLL(built, os.RTLD_LAZY | os.RTLD_DEEPBIND)
    os.environ["CUDNN_FRONTEND_CUDART_LIB_NAME"] = built  # the loader remembers it by this name
    library.nvte_create_fused_attn_config.restype = ctypes.c_void_p
    return library


def cudnn_version(installed_at):
    return _load(installed_at).cudnnGetVersion()


def fused_attention_backend(installed_at, attributes, params):
    """Gives the back end's number, or -1 and the reason. `attributes` is the header's enum of the fields."""
    library, major = _load(installed_at), torch.cuda.get_device_capability()[0]
    # The one limit that only the search for an engine would find. Transformer Engine's source states it.
    if major == 10 and params.is_training and params.head_dim_qk == 256 and library.cudnnGetVersion() < 92500:
        return -1, "Blackwell's backward kernel for heads of 256 takes packed rows from cuDNN 9.25 on"

    ctypes.c_int.in_dll(library, "current_device").value = major
    numbers = {each.name.removeprefix("kNVTEFusedAttnConfig").lower(): each.value for each in attributes}
    config, reason = ctypes.c_void_p(library.nvte_create_fused_attn_config()), ctypes.c_char_p()
    for field in dataclasses.fields(params):
        value = _as_c(getattr(params, field.name), field.type)
        number, size = numbers[field.name.replace("_", "")], ctypes.c_size_t(ctypes.sizeof(value))
        library.nvte_set_fused_attn_config_attribute(config, number, ctypes.byref(value), size)
    backend = library.nvte_get_fused_attn_backend_v2(config, ctypes.byref(reason))
    library.nvte_destroy_fused_attn_config(config)
    return backend, reason.value.decode()


def _as_c(value, kind):
    if issubclass(kind, enum.Enum):
        return ctypes.c_int(value)
    return {bool: ctypes.c_bool, float: ctypes.c_float, int: ctypes.c_int64}[kind](value)
