"""An out-of-tree SGLang platform on which the stock wheel serves with plain torch operations."""

from collections.abc import Callable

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

        from megarl.engines.cpu.kernels import CpuAttention, OneDrawSampler

        # Under this name, because SGLang keeps Triton away from the backend that bears it.
        register_attention_backend("torch_native")(CpuAttention)
        register_attention_backend("intel_amx")(CpuAttention)  # whose kernels the wheel lacks
        register_sampler_backend("pytorch", OneDrawSampler)
        # Here and there SGLang turns to the device that torch was built for, present or not.
        torch.cuda.synchronize = torch.cpu.synchronize
        torch.cuda.current_device = torch.cpu.current_device  # type: ignore[assignment]
        # The record of chosen experts would be pinned, which needs CUDA.
        ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)

    def post_load_model(self, model: torch.nn.Module) -> None:
        """Supplies what only some models need. They have imported its libraries by now."""
        from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
        from sglang.srt.runtime_context import get_lora, get_parallel

        from megarl.engines.cpu import parallelism

        if get_lora().enable_lora:
            _pin_nothing()
        if get_parallel().attn_dp_enabled:
            parallelism.enable_dp_attention()
        if get_parallel().moe_ep_size > 1:
            parallelism.enable_expert_parallelism()
        modules = list(model.modules())
        if any(hasattr(module, "kv_b_proj") for module in modules):
            _attend_to_latents()
        if any(isinstance(module, RadixLinearAttention) for module in modules):
            from megarl.engines.cpu.delta_net import replace_kernels

            replace_kernels()
        if any(parameter.dtype == torch.float8_e4m3fn for parameter in model.parameters()):
            from megarl.engines.cpu.fp8 import compute_dequantized

            compute_dequantized(model)


def _pin_nothing() -> None:
    """SGLang's LoRA layers pin their tables without asking the platform, and that needs CUDA."""

    def unpinned(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor, *_: tensor  # type: ignore[method-assign]


def _attend_to_latents() -> None:
    """MLA has a form for prompts that needs a kernel of its own. The other is attention to one wide head."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )

    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
