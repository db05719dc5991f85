"""Makes a process without a GPU take the trainer's GPU branches. For tests only.

Transformer Engine's real Python runs, and so do Megatron's CPU Adam and its DeepEP dispatcher. Compiled
kernels are replaced by torch (`kernels.py`, `flash_attention.py`, `deep_ep.py`), and Triton's run under its
interpreter. The real core library says which shapes cuDNN's attention takes (`core_library.py`). That checks
how megarl wires these libraries, and says nothing of their kernels, FP8 or speed.
"""

import dataclasses
import functools
import os
import sys
import types
import warnings
import weakref
from pathlib import Path

# `make test` installs it here.
INSTALLED_AT = Path(sys.prefix) / "transformer-engine"
# Code in these paths is told that there is a GPU, and that its tensors are on it.
_SEES_A_GPU = ("/transformer_engine/", "/cpu_offloading/hybrid_optimizer.py")
CAPABILITIES = {"A100": 8, "H100": 9, "B200": 10}
_gpu = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="NVIDIA H100")


def activate():
    """Call before anything imports Triton or Megatron."""
    # The first keeps Transformer Engine from loading its core library.
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0", TRITON_INTERPRET="1")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    sys.path.append(str(INSTALLED_AT))
    from tests.support.transformer_engine_on_cpu import deep_ep, extension, flash_attention

    sys.modules["transformer_engine_torch"] = extension.build(INSTALLED_AT)
    sys.modules["deep_ep"] = deep_ep
    sys.modules["flash_attn"] = None
    flash_attention.install()
    _pretend_to_have_a_gpu()
    with warnings.catch_warnings(action="ignore"):  # that it finds no compiled extension
        import transformer_engine.common
    transformer_engine.common.load_framework_extension = lambda framework: None
    import transformer_engine.pytorch  # before megarl hides it from a process without a GPU

    _keep_on_the_cpu()
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda *args, **kwargs: [0.0] * 3  # the interpreter has no clock to tune by
    from megarl.training import logprobs
    from megarl.training.kernels import logits_triton
    from megarl.training.mcore import megatron_config, model_runner

    logprobs.kernels_for = lambda hidden: logits_triton
    model_runner.find_platform = lambda: dataclasses.replace(megatron_config.find_platform(), gpu=True)


def set_apex(present):
    """As if Megatron had found Apex's fused gradient accumulation, or not, when it was imported."""
    from megatron.core.tensor_parallel import layers

    from tests.support.transformer_engine_on_cpu import kernels

    layers._grad_accum_fusion_available = present
    module = types.SimpleNamespace(wgrad_gemm_accum_fp32=kernels.wgrad_gemm_accum_fp32)
    layers.fused_weight_gradient_mlp_cuda = module if present else None


def set_gpu(name):
    """One of `CAPABILITIES`. Transformer Engine forgets what it knew of the last one."""
    from transformer_engine.pytorch import utils
    from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

    _gpu.major, _gpu.name = CAPABILITIES[name], f"NVIDIA {name}"
    utils._get_device_compute_capability.cache_clear()
    _attention_backends["backend_selection_requires_update"] = True


def _caller_sees_a_gpu():
    file = sys._getframe(2).f_code.co_filename
    return any(part in file for part in _SEES_A_GPU)


def _pretend_to_have_a_gpu():
    import torch

    torch.cuda.get_device_properties = lambda device=None: _gpu
    torch.cuda.get_device_capability = lambda device=None: (_gpu.major, _gpu.minor)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.is_available = lambda: _caller_sees_a_gpu()

    pinned = weakref.WeakValueDictionary()  # these alone count as being on the host

    def pin_memory(tensor):
        pinned[id(tensor)] = tensor
        return tensor

    torch.Tensor.pin_memory = pin_memory
    torch.Tensor.is_cuda = property(lambda tensor: _caller_sees_a_gpu() and id(tensor) not in pinned)

    def on_cpu(factory):
        @functools.wraps(factory)
        def make(*args, device=None, pin_memory=False, **kwargs):
            wants_gpu = isinstance(device, int) or str(device).startswith("cuda")
            return factory(*args, device="cpu" if wants_gpu else device, **kwargs)

        return make

    for name in ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


def _keep_on_the_cpu():
    import torch

    replacements = {
        "canonicalize_device": lambda device: torch.device("cpu"),
        "get_dummy_wgrad": lambda shape, dtype, zero=False: torch.zeros(shape, dtype=dtype),
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine."):
            vars(module).update({key: value for key, value in replacements.items() if key in vars(module)})
