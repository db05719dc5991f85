"""Norms on the outputs of attention and of the MLP, as Gemma has them."""

import functools
from typing import Any

from megatron.core.transformer.mlp import MLP
from torch import Tensor

from megarl.models.parts.part import SpecProvider


def add_post_norms(layer: Any, provider: SpecProvider) -> None:
    """Gives the attention and the MLP in a layer's spec a `post_norm` each."""
    layer.self_attention.module = _with_post_norm(layer.self_attention.module, provider)
    if isinstance(layer.mlp.func, type):  # an MoE layer's class
        build_mlp = _with_post_norm(layer.mlp.func, provider)
    else:
        build_mlp = _with_post_norm(MLP, provider).as_mlp_submodule
    layer.mlp = functools.partial(build_mlp, **layer.mlp.keywords)


def _with_post_norm(module_class: Any, provider: SpecProvider) -> Any:
    class WithPostNorm(module_class):
        def __init__(self, config: Any, **kwargs: Any) -> None:
            super().__init__(config, **kwargs)
            self.post_norm = provider.norm(
                config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon
            )

        def forward(self, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
            output, _no_bias = super().forward(*args, **kwargs)
            return self.post_norm(output), None

    return WithPostNorm
