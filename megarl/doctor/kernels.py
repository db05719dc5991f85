"""The trainer's two kernels, in bfloat16, against plain torch in float64."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megarl.batch.packing import pack
from megarl.config import Config
from megarl.doctor import tiny
from megarl.doctor.finding import require_below
from megarl.models.reading import parse_architecture
from megarl.training.device import device, on_gpu
from megarl.training.logprobs import logprobs_and_entropy

_MAX_ERROR = 0.02  # bfloat16 rounds by up to 0.004


def logprob_head(config: Config, folder: Path) -> str:
    torch.manual_seed(0)
    tokens, width, vocab, padding, temperature = 300, 256, 9001, 7, 0.7
    targets = torch.randint(vocab, (tokens,)).to(device())

    def kernel(hidden: Tensor, weight: Tensor) -> Tensor:
        both = logprobs_and_entropy(hidden, weight, targets, temperature=temperature, vocab=vocab)
        return torch.stack(both)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        logprobs = (hidden @ weight[:vocab].T / temperature).log_softmax(1)
        return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)])

    return compare(kernel, plain, [torch.randn(tokens, width), torch.randn(vocab + padding, width) / 10])


def packed_attention(config: Config, folder: Path) -> str:
    from megarl.training.mcore import attention

    torch.manual_seed(0)
    model = parse_architecture(tiny.DENSE, "the doctor's model")
    (core,) = model.cores
    packed = pack(tiny.rollouts(), share_prompts=True)  # so that runs have more keys than queries
    stream = attention.describe_stream(packed, model, torch.bfloat16)
    kernel = attention.flash_attention if on_gpu() else attention.attention_by_run
    queries = torch.randn(sum(packed.query_lengths), core.heads, core.key_size)
    keys, values = torch.randn(2, sum(packed.key_lengths), core.kv_heads, core.key_size)

    def plain(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        runs = zip(packed.query_lengths, packed.key_lengths, strict=True)
        visible = torch.block_diag(*(torch.ones(q, k, dtype=torch.bool).tril(k - q) for q, k in runs))
        key, value = (heads.repeat_interleave(core.heads // core.kv_heads, 1) for heads in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) / core.key_size**0.5
        weights = scores.masked_fill(~visible.to(device()), -torch.inf).softmax(2)
        return torch.einsum("hqk,khd->qhd", weights, value)

    return compare(functools.partial(kernel, stream=stream, core=core), plain, [queries, keys, values])


def compare(kernel: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor]) -> str:
    """Both get the same rounded inputs, and the same random gradient of their output."""
    rounded = [tensor.to(device(), torch.bfloat16).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in rounded]
    got, expected = kernel(*rounded), plain(*exact)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    expected.backward(upstream.double())
    gradients = [_relative_error(ours.grad, theirs.grad) for ours, theirs in zip(rounded, exact, strict=True)]
    errors = {"output off by": _relative_error(got, expected), "gradients by": torch.stack(gradients).max()}
    return require_below(_MAX_ERROR, {name: float(error) for name, error in errors.items()})


def _relative_error(got: Tensor | None, expected: Tensor | None) -> Tensor:
    assert got is not None and expected is not None, "an input has no gradient"
    return (got.detach() - expected.detach()).norm() / expected.detach().norm()
