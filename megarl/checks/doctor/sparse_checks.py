"""Checks sparse attention's kernels against dense attention under a mask, with GLM-5's sizes of heads."""

from pathlib import Path

import torch
from torch import Tensor

from megarl.checks.doctor.kernel_checks import compare
from megarl.checks.finding import require_below
from megarl.config import Config
from megarl.training.device import device
from megarl.training.kernels.sparse_attention import Run, select_keys, sparse_attention

_TOKENS = 200
_TOP_K = 72
_SCALE = 1 / 16
_VALUE_SIZE = 512


def selection_and_attention(config: Config, folder: Path) -> str:
    torch.manual_seed(0)
    places = torch.arange(_TOKENS, device=device())
    index_query, index_keys, weights = (
        torch.randn(_TOKENS, *shape).to(device(), torch.bfloat16) for shape in [(32, 128), (128,), (32,)]
    )
    selected = select_keys(index_query, weights.float(), index_keys, [Run(_TOKENS, places)], _TOP_K)
    mask = (selected[:, :, None] == places).any(1)

    causal = places <= places[:, None]
    products = index_query.double() @ index_keys.double().T
    scores = (products.relu() * weights[:, :, None]).sum(1).masked_fill(~causal, -torch.inf)
    best = causal & (scores >= scores.topk(_TOP_K).values[:, -1:])
    selection = require_below(0.001, {"wrong selections": float((mask != best).sum() / best.sum())})

    def kernel(query: Tensor, keys: Tensor) -> Tensor:
        return sparse_attention(query, keys, selected, _VALUE_SIZE, _SCALE)

    def plain(query: Tensor, keys: Tensor) -> Tensor:
        logits = (query @ keys.T * _SCALE).masked_fill(~mask[:, None], -torch.inf)
        return logits.softmax(2) @ keys[:, :_VALUE_SIZE]

    return (
        f"{selection}, {compare(kernel, plain, [torch.randn(_TOKENS, 64, 576), torch.randn(_TOKENS, 576)])}"
    )
