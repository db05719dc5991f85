"""The trainer's two kernels, in bfloat16, against plain torch in float64."""

import dataclasses
import functools
import importlib
import itertools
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
from megarl.training.kernels.attention import attention_by_run, flash_attention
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
    return _check_attention(window=None, has_sinks=False)


def attention_with_sinks(config: Config, folder: Path) -> str:
    return _check_attention(window=40, has_sinks=True)


def _check_attention(*, window: int | None, has_sinks: bool) -> str:
    from megarl.training.mcore.attention import describe_stream

    torch.manual_seed(0)
    model = parse_architecture(tiny.DENSE, "the doctor's model")
    core = dataclasses.replace(model.cores[0], window=window, sinks=has_sinks)
    packed = pack(tiny.rollouts(), share_prompts=True)  # so that runs have more keys than queries
    stream = describe_stream(packed, model, torch.bfloat16)
    queries = torch.randn(sum(packed.query_lengths), core.heads, core.key_size)
    keys, values = torch.randn(2, sum(packed.key_lengths), core.kv_heads, core.key_size)

    def kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return (flash_attention if on_gpu() else attention_by_run)(query, key, value, stream, core, sinks)

    def plain(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        runs, reach = zip(packed.query_lengths, packed.key_lengths, strict=True), window or len(key)
        visible = torch.block_diag(*(torch.ones(q, k).tril(k - q).triu(k - q - reach + 1) for q, k in runs))
        key, value = (heads.repeat_interleave(core.heads // core.kv_heads, 1) for heads in (key, value))
        weights = (torch.einsum("qhd,khd->hqk", query, key) * core.scale).exp() * visible.to(device())
        totals = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("hqk,khd->qhd", weights / totals, value)

    sinks = [torch.randn(core.heads) + 3] if has_sinks else []
    return compare(kernel, plain, [queries, keys, values, *sinks])


def delta_net(config: Config, folder: Path) -> str:
    importlib.import_module("megarl.training.mcore")  # before anything imports Megatron
    from megarl.models.mcore.delta_rule import FlashKernels, Runs, TorchKernels

    torch.manual_seed(0)
    lengths, size = [70, 1, 29], 128
    runs = Runs(
        lengths, torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device())
    )

    def through(
        kernels: FlashKernels | TorchKernels, inputs: Tensor, weight: Tensor, gates: Tensor
    ) -> Tensor:
        """One head of keys, and two of values."""
        query, key, value = kernels.convolve(inputs, weight, runs).unflatten(1, (4, size)).split([1, 1, 2], 1)
        strength, rate = gates.sigmoid()
        return kernels.delta_rule(query, key, value, -rate.float() / 8, strength, runs)

    inputs = [
        torch.randn(sum(lengths), 4 * size),
        torch.randn(4 * size, 1, 4),
        torch.randn(2, sum(lengths), 2),
    ]
    fused, plain = (functools.partial(through, kernels) for kernels in (FlashKernels(), TorchKernels()))
    return compare(fused, plain, inputs, limit=0.05)  # it rounds several times on the way


def compare(
    kernel: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    limit: float = _MAX_ERROR,
) -> str:
    """Both get the same rounded inputs, and the same random gradient of their output."""
    rounded = [tensor.to(device(), torch.bfloat16).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in rounded]
    got, expected = kernel(*rounded), plain(*exact)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    expected.backward(upstream.double())
    gradients = [_relative_error(ours.grad, theirs.grad) for ours, theirs in zip(rounded, exact, strict=True)]
    errors = {"output off by": _relative_error(got, expected), "gradients by": torch.stack(gradients).max()}
    return require_below(limit, {name: float(error) for name, error in errors.items()})


def _relative_error(got: Tensor | None, expected: Tensor | None) -> Tensor:
    assert got is not None and expected is not None, "an input has no gradient"
    return (got.detach() - expected.detach()).norm() / expected.detach().norm()
