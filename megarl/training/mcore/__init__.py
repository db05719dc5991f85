"""Everything that imports Megatron-Core. Without a GPU, importing it sends CUDA calls to the CPU."""

from megarl.training.device import on_gpu
from megarl.training.mcore.optional import hide, hide_if_broken

hide("flash_mla")  # SGLang's; Megatron wants it only to generate, and fails if its library does not load
if not on_gpu():
    from megarl.training.mcore.cpu_redirect import redirect_cuda_to_cpu

    redirect_cuda_to_cpu()

# SGLang's too. It asserts a CUDA toolkit, a driver and a version of NCCL as it is imported.
DEEP_EP_PROBLEM = hide_if_broken("deep_ep")
