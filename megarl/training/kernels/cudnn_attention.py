"""cuDNN's fused attention, through Transformer Engine."""

import torch
from torch import Tensor

from megarl.models.parts.core import Core
from megarl.training.kernels.torch_attention import AttentionRuns

_MASK = "padding_causal_bottom_right"


class CudnnAttention(torch.nn.Module):
    """Attention for the heads on one of `tp` ranks. Keys and values may have different head sizes."""

    def __init__(self, core: Core, tp: int) -> None:
        from transformer_engine.pytorch import DotProductAttention

        super().__init__()
        self.core = core
        self.attention = DotProductAttention(
            core.heads // tp,
            (core.key_size, core.value_size),
            num_gqa_groups=core.kv_heads // tp,
            qkv_format="thd",
            attn_mask_type=_MASK,
            window_size=(core.window - 1, 0) if core.window else None,
            softmax_scale=core.scale,
        )

    def supports(self, runs: AttentionRuns) -> bool:
        """Returns whether Transformer Engine would choose cuDNN for these runs on this GPU.

        It always asks about training mode, so that old log-probs come from the same kernel as the update's.
        """
        from transformer_engine.pytorch.attention.dot_product_attention import utils

        params = utils.AttentionParams(
            qkv_dtype=torch.bfloat16,
            qkv_layout="thd_thd_thd",
            batch_size=len(runs.query_lengths),
            num_heads=self.attention.num_attention_heads,
            num_gqa_groups=self.attention.num_gqa_groups,
            max_seqlen_q=max(runs.query_lengths),
            max_seqlen_kv=max(runs.key_lengths),
            num_tokens_q=sum(runs.query_lengths),
            num_tokens_kv=sum(runs.key_lengths),
            head_dim_qk=self.core.key_size,
            head_dim_v=self.core.value_size,
            attn_mask_type=_MASK,
            window_size=self.attention.window_size,
            core_attention_bias_requires_grad=False,
            deterministic=self.attention.deterministic,
            softmax_scale=self.core.scale,
            is_training=True,
        )
        _uses_flash, _flash_version, uses_cudnn, *_ = utils.get_attention_backend(params)
        return bool(uses_cudnn)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, runs: AttentionRuns) -> Tensor:
        output = self.attention(
            query,
            key,
            value,
            cu_seqlens_q=runs.query_bounds,
            cu_seqlens_kv=runs.key_bounds,
            max_seqlen_q=max(runs.query_lengths),
            max_seqlen_kv=max(runs.key_lengths),
        )
        return output.view(*query.shape[:2], self.core.value_size)
