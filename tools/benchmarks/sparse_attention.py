"""Times one layer's sparse attention on a GPU, with the published head sizes, and checks a sample of it.

    python -m tools.benchmarks.sparse_attention [TOKENS]

One rank has all heads and one row of TOKENS (32,768) tokens. The inputs are random, so neighbouring tokens
select unrelated keys, which is the worst case for the GPU's cache.
"""

import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from megarl.training.kernels.sparse_attention import Run, select_keys, sparse_attention

MODELS = {"GLM-5": (64, 32), "DeepSeek-V3.2": (128, 64)}  # the heads of the attention, and of the indexer
KEY_SIZE = 576
VALUE_SIZE = 512
INDEX_SIZE = 128
TOP_K = 2048
SCALE = 1 / 16


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    """Returns the result and the milliseconds of a second call, as the first compiles the kernels."""
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, 1000 * (time.perf_counter() - start)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def measure(tokens: int, heads: int, index_heads: int) -> str:
    torch.cuda.reset_peak_memory_stats()
    index_query, index_keys = random(tokens, index_heads, INDEX_SIZE), random(tokens, INDEX_SIZE)
    weights = random(tokens, index_heads).float()
    query, keys = random(tokens, heads, KEY_SIZE).requires_grad_(), random(tokens, KEY_SIZE).requires_grad_()
    upstream = random(tokens, heads, VALUE_SIZE)
    runs = [Run(tokens, torch.arange(tokens, device="cuda"))]

    selected, indexer = timed(lambda: select_keys(index_query, weights, index_keys, runs, TOP_K))
    output, forward = timed(lambda: sparse_attention(query, keys, selected, VALUE_SIZE, SCALE))
    _, backward = timed(lambda: torch.autograd.grad(output, (query, keys), upstream, retain_graph=True))
    peak = torch.cuda.max_memory_allocated() / 2**30

    # Dense attention under a mask, in float64, for a sample of the tokens.
    sample = torch.linspace(0, tokens - 1, 64, device="cuda").long()
    causal = runs[0].keys <= sample[:, None]
    products = index_query[sample].double() @ index_keys.double().T
    scores = (products.relu() * weights[sample, :, None]).sum(1).masked_fill(~causal, -torch.inf)
    best = causal & (scores >= scores.topk(min(TOP_K, tokens)).values[:, -1:])
    mask = torch.stack([torch.isin(runs[0].keys, row) for row in selected[sample]])
    exact_query, exact_keys = (each.detach().double().requires_grad_() for each in (query[sample], keys))
    logits = (exact_query @ exact_keys.T * SCALE).masked_fill(~mask[:, None], -torch.inf)
    expected = logits.softmax(2) @ exact_keys[:, :VALUE_SIZE]
    expected.backward(upstream[sample].double())
    d_query, d_keys = torch.autograd.grad(output[sample], (query, keys), upstream[sample])
    pairs = [(output[sample], expected), (d_query[sample], exact_query.grad), (d_keys, exact_keys.grad)]
    error = max(((got - exact).norm() / exact.norm()).item() for got, exact in pairs if exact is not None)
    return (
        f"indexer {indexer:.0f} ms, forward {forward:.0f} ms, backward {backward:.0f} ms, "
        f"peak {peak:.1f} GiB with inputs and gradients; {int((best & ~mask).sum())} of {int(best.sum())} "
        f"best keys missed, {int((mask & ~best).sum())} others taken, relative error {error:.1e}"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    length = int(sys.argv[1]) if sys.argv[1:] else 32768
    for name, sizes in MODELS.items():
        print(f"{name}, {length} tokens: {measure(length, *sizes)}", flush=True)
