"""A stand-in for `transformer_engine_torch`, which only nvcc can build."""

import enum
import functools
import re
import types

from tests.support.transformer_engine_on_cpu import core_library, kernels

# These are declared in the extension's own source, which is not in the wheels.
_OWN_ENUMS = {
    "FP8FwdTensors": [f"GEMM{n}_{part}" for n in (1, 2, 3) for part in ("INPUT", "WEIGHT", "OUTPUT")],
    "FP8BwdTensors": [f"GRAD_{part}{n}" for n in (1, 2, 3) for part in ("OUTPUT", "INPUT")],
    "NVTERoutingMapFormat": ["BYTEMAP", "BITMAP_U8"],
    "NVTEQBHistogramMode": ["TWO_KERNEL", "FUSED_ATOMIC"],
}
_UNBOUND = {"kInt16", "kInt64", "kFloat8E8M0", "kNumTypes"}  # in the headers, but not given to Python


def build(installed_at):
    module = types.ModuleType("transformer_engine_torch")
    headers = sorted((installed_at / "transformer_engine/common/include/transformer_engine").glob("*.h"))
    assert headers, f"Transformer Engine is not in {installed_at}; `make test` installs it"
    for header in headers:
        vars(module).update(_enums(header.read_text()))
    vars(module).update({name: enum.IntEnum(name, members, start=0) for name, members in _OWN_ENUMS.items()})
    vars(module).update(kernels.TRANSFORMER_ENGINE)
    module.get_cudnn_version = functools.partial(core_library.cudnn_version, installed_at)
    module.get_fused_attn_backend = functools.partial(
        core_library.fused_attention_backend, installed_at, module.NVTEFusedAttnConfigAttribute
    )
    # Transformer Engine reaches the last two through `import *`, and names them without calling them.
    module.__all__ = [*(name for name in vars(module) if name[0] != "_"), "layernorm_fwd", "layernorm_bwd"]
    module.__getattr__ = _absent
    return module


def _enums(source):
    source = re.sub(r"/\*.*?\*/|//[^\n]*", "", source, flags=re.DOTALL)
    for name, body in re.findall(r"enum\s+(?:class\s+)?(\w+)\s*\{(.*?)\}", source, re.DOTALL):
        members, value = {}, -1
        for member, stated in re.findall(r"(\w+)\s*(?:=\s*(-?\w+))?", body):
            value = members.get(stated) if stated in members else int(stated or value + 1)
            members[member] = value
        yield name, enum.IntEnum(name, {key: value for key, value in members.items() if key not in _UNBOUND})


def _absent(name):
    """Anything else can be imported and named in an annotation, but not called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def refuse(*args, **kwargs):
        raise NotImplementedError(f"the tests have no torch version of {name}")

    return type(name, (), {"__init__": refuse})
