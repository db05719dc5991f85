"""The training code that imports Megatron-Core.

Importing this package prepares the process for Megatron. It hides optional libraries that would break
Megatron's import, and on a machine without a GPU it redirects CUDA calls to the CPU.
"""

import importlib
import sys

from megarl.training.device import on_gpu

# Megatron tries these if they are installed. Without a GPU they take seconds to import, fail for lack of
# libcuda, or replace Megatron's own kernels with GPU ones.
_GPU_LIBRARIES = (
    *("cutlass", "deep_ep", "flash_attn", "flashinfer", "quack"),  # installed with SGLang
    *("amp_C", "apex", "fla", "fused_weight_gradient_mlp_cuda", "transformer_engine"),  # in the GPU image
)


def _hide(module: str) -> None:
    """Makes importing the module raise ImportError, which is the only error that Megatron handles."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]


def _hide_if_broken(module: str) -> str | None:
    """Hides the module if it fails to import, and returns the reason."""
    try:
        importlib.import_module(module)
    except Exception as error:
        _hide(module)
        return f"{type(error).__name__}: {error}"
    return None


# Installed with SGLang. Megatron needs it only for generation, but fails if its library does not load.
_hide("flash_mla")
if not on_gpu():
    from megarl.training.mcore.cpu_redirect import redirect_cuda_to_cpu

    for _library in _GPU_LIBRARIES:
        _hide(_library)
    redirect_cuda_to_cpu()

# DeepEP comes with SGLang too. Its import asserts a CUDA toolkit, a driver and a certain version of NCCL.
DEEP_EP_PROBLEM = _hide_if_broken("deep_ep")
