"""An out-of-tree SGLang platform on which the stock wheel serves with plain torch operations."""

from collections.abc import Callable
from typing import Any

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
        """Does nothing. The inherited method collects garbage, which adds half a second to a weight sync."""

    def apply_server_args_defaults(self, server_args: Any) -> None:
        # For a model with sparse attention, SGLang asks for this even without a GPU.
        torch.cuda.get_device_capability = lambda *_: (0, 0)

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        if kind != "dsa":
            return None
        from megarl.engines.cpu.sparse_attention import CpuSparsePool

        return CpuSparsePool

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm == "EAGLE"  # which is what SGLang makes of NEXTN

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        from megarl.engines.cpu.speculation import next_slots

        return next_slots

    def init_backend(self) -> None:
        from sglang.srt.configs import update_config
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
        from sglang.srt.layers.sampler import register_sampler_backend
        from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS

        from megarl.engines.cpu.kernels import CpuAttention, OneDrawSampler

        # It takes over this name, because SGLang avoids Triton only for the backend that is called so.
        register_attention_backend("torch_native")(CpuAttention)
        register_attention_backend("intel_amx")(CpuAttention)  # whose kernels the wheel lacks
        register_sampler_backend("pytorch", OneDrawSampler)
        # In places SGLang calls the device that torch was built for, even if there is none.
        torch.cuda.synchronize = torch.cpu.synchronize
        torch.cuda.current_device = torch.cpu.current_device  # type: ignore[assignment]
        # The buffer that records the chosen experts would be pinned, which needs CUDA.
        ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)
        # It would widen MLPs for kernels that the wheel lacks, and then fail to load towers and adapters.
        update_config.update_intermediate_size = lambda config, *_: config

    def post_load_model(self, model: torch.nn.Module) -> None:
        """Sets up what only some models need. By now, SGLang has imported the modules that this changes."""
        from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
        from sglang.srt.runtime_context import get_lora, get_parallel, get_spec

        from megarl.engines.cpu import parallelism
        from megarl.engines.cpu.kernels import use_faster_linear

        if next(model.parameters()).dtype == torch.float32:
            use_faster_linear(model)
        if get_lora().enable_lora:
            _disable_pinned_memory()
        if get_parallel().attn_dp_enabled:
            parallelism.enable_dp_attention()
        if get_parallel().moe_ep_size > 1:
            parallelism.enable_expert_parallelism()
        if get_spec().speculative_algorithm:
            from megarl.engines.cpu import speculation

            speculation.replace_kernels()
        modules = list(model.modules())
        if any(hasattr(module, "kv_b_proj") for module in modules):
            _use_absorbed_mla()
        for attention in (module for module in modules if hasattr(module, "qk_norm_impl")):
            _normalise_without_triton(attention)
        if any(getattr(module, "use_dsa", False) for module in modules):
            from megarl.engines.cpu import sparse_attention

            sparse_attention.replace_kernels(model)
        if any(getattr(module, "final_logit_softcapping", None) for module in modules):
            _softcap_without_triton()
        if any(isinstance(module, RadixLinearAttention) for module in modules):
            from megarl.engines.cpu.delta_net import replace_kernels

            replace_kernels()
        if any(parameter.dtype == torch.float8_e4m3fn for parameter in model.parameters()):
            from megarl.engines.cpu.fp8 import dequantize_on_the_fly

            dequantize_on_the_fly(model)


def _disable_pinned_memory() -> None:
    """SGLang's LoRA layers pin memory without asking the platform, and pinning needs CUDA."""

    def unpinned(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, pin_memory=False, **kwargs: factory(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor, *_: tensor  # type: ignore[method-assign]


def _normalise_without_triton(attention: Any) -> None:
    """Has MiniMax's attention call its two norms, instead of the kernel that fuses them."""
    attention.qk_norm_impl.forward = lambda query, key: (attention.q_norm(query), attention.k_norm(key))


def _softcap_without_triton() -> None:
    from sglang.srt.layers import logits_processor

    logits_processor.fused_softcap = lambda logits, softcap: logits.div_(softcap).tanh_().mul_(softcap)


def _use_absorbed_mla() -> None:
    """Makes MLA attend to its latents, as one wide head, in prefill too. The other form needs a kernel."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import (
        AttentionBackendRegistry,
        AttnForwardMethod,
    )

    AttentionBackendRegistry.register("torch_native", lambda *_: AttnForwardMethod.MLA)
