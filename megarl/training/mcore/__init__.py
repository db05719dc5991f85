"""Everything that imports Megatron-Core. Without a GPU, importing it sends CUDA calls to the CPU."""

import torch

if not torch.cuda.is_available():
    from megarl.training.mcore.cpu import redirect_cuda_to_cpu

    redirect_cuda_to_cpu()
