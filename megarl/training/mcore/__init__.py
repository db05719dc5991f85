"""Everything that imports Megatron-Core. Without a GPU, importing it sends CUDA calls to the CPU."""

from megarl.training.device import on_gpu
from megarl.training.mcore.optional import hide, hide_if_broken

if not on_gpu():
    from megarl.training.mcore.cpu import redirect_cuda_to_cpu

    redirect_cuda_to_cpu()

# SGLang installs these two. Megatron wants the first only to generate. The second asserts a CUDA toolkit, a
# driver and a version of NCCL as it is imported.
hide("flash_mla")
DEEP_EP_PROBLEM = hide_if_broken("deep_ep")
