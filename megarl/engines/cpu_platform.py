"""An out-of-tree SGLang platform on which the stock wheel serves with plain torch operations."""

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT  # SGLang's own CPU platform needs kernels that its wheel lacks

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def is_pin_memory_available(self, device: torch.device | None = None) -> bool:
        return False

    def empty_cache(self) -> None:
        """There is none. The inherited one collects garbage, for half a second of each weight sync."""

    def init_backend(self) -> None:
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
        from sglang.srt.layers.sampler import register_sampler_backend
        from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

        from megarl.engines.cpu_kernels import BatchedDecodeAttention, OneDrawSampler

        # Under this name, because SGLang keeps Triton away from the backend that bears it.
        register_attention_backend("torch_native")(BatchedDecodeAttention)
        register_sampler_backend("pytorch", OneDrawSampler)
        # Before it releases memory SGLang waits for the device that torch was built for, present or not.
        torch.cuda.synchronize = torch.cpu.synchronize
        # The record of chosen experts would be pinned, which needs CUDA.
        ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)
