"""Checks the trainer's kernels in bfloat16 against plain torch in float64, forward and backward."""

import dataclasses
import functools
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from megarl.batch.packing import pack
from megarl.checks.doctor import tiny_inputs
from megarl.checks.finding import require_below
from megarl.config import Config
from megarl.errors import RunError
from megarl.models.hf_config import parse_architecture
from megarl.models.parts.core import Core
from megarl.planning.planner import configured_architecture
from megarl.training.device import device, on_gpu, to_device
from megarl.training.kernels.core_attention import (
    AttentionBackend,
    CoreAttention,
    fused_attention_problem,
    preferred_backend,
)
from megarl.training.kernels.gathering import split_into_calls
from megarl.training.layout import check_layout
from megarl.training.logprobs import logprobs_and_entropy

_MAX_ERROR = 0.02  # bfloat16 rounds by up to 0.004
_LONGEST_WINDOW = 1024  # rows do not grow to exceed a longer one, as the reference holds all scores


def logprob_head(config: Config, folder: Path) -> str:
    torch.manual_seed(0)
    tokens = 300
    width = 256
    vocab = 9001
    padding = 7  # rows of the head beyond the vocabulary
    temperature = 0.7
    targets = torch.randint(vocab, (tokens,)).to(device())

    def kernel(hidden: Tensor, weight: Tensor) -> Tensor:
        both = logprobs_and_entropy(hidden, weight, targets, temperature=temperature, vocab=vocab)
        return torch.stack(both)

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        logprobs = (hidden @ weight[:vocab].T / temperature).log_softmax(1)
        return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)])

    return compare(kernel, plain, [torch.randn(tokens, width), torch.randn(vocab + padding, width) / 10])


def packed_attention(config: Config, folder: Path) -> str:
    """Checks each kind of attention layer of the configured model, as an actor rank would run it."""
    if not config.model.path:
        return _check_attention(_tiny_core(), 1, _backend(transformer_engine=False))
    model = configured_architecture(config.model)
    actor = config.actor
    check_layout("actor", actor, model)
    is_installed = importlib.util.find_spec("transformer_engine") is not None
    uses_transformer_engine = is_installed and actor.transformer_engine is not False
    allows_cudnn = actor.megatron.get("attention_backend", "fused") in ("fused", "auto")
    preferred = _backend(transformer_engine=uses_transformer_engine and allows_cudnn)
    if problem := fused_attention_problem(model.cores, preferred):
        raise RunError(problem)
    results = [_check_attention(core, actor.tp, preferred) for core in model.cores if not core.top_k]
    return "\n".join(results) or "the model has only sparse attention, which has a check of its own"


def attention_with_sinks(config: Config, folder: Path) -> str:
    core = dataclasses.replace(_tiny_core(), window=40, sinks=True)
    return _check_attention(core, 1, _backend(transformer_engine=False))


def _tiny_core() -> Core:
    return parse_architecture(tiny_inputs.DENSE, "the doctor's model").cores[0]


def _backend(*, transformer_engine: bool) -> AttentionBackend:
    return preferred_backend(torch.bfloat16, gpu=on_gpu(), transformer_engine=transformer_engine)


def _check_attention(core: Core, tp: int, preferred: AttentionBackend) -> str:
    torch.manual_seed(0)
    # The rows share prompts, so that there are more keys than queries, and are longer than the window.
    packed = pack(
        tiny_inputs.rollouts(prompt=70 + min(core.window or 0, _LONGEST_WINDOW)), share_prompts=True
    )
    assert packed.keys is not None
    attention = CoreAttention(core, tp, preferred)
    calls = split_into_calls(packed)
    runs = list(zip(packed.query_lengths, to_device(packed.keys).split(packed.key_lengths), strict=True))

    def kernel(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attention(query, key, value, calls, sinks)

    def plain(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        key, value = (heads.repeat_interleave(core.heads // core.kv_heads, 1) for heads in (key, value))
        outputs = []
        for queries, (count, places) in zip(query.split(packed.query_lengths), runs, strict=True):
            last = len(places) - count  # the last key that the first query sees
            visible = (
                queries.new_ones(count, len(places)).tril(last).triu(last - (core.window or len(places)) + 1)
            )
            weights = (torch.einsum("qhd,khd->hqk", queries, key[places]) * core.scale).exp() * visible
            totals = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
            outputs.append(torch.einsum("hqk,khd->qhd", weights / totals, value[places]))
        return torch.cat(outputs)

    inputs = [torch.randn(len(packed.tokens), *shape) for shape in core.shapes(tp)]
    inputs[0] /= core.scale * core.key_size**0.5  # scores of unit size, also where the model scales none
    sinks = [torch.randn(core.heads // tp) + 3] if core.sinks else []
    shape = f"{core.heads // tp} heads of {core.key_size}"
    if core.value_size != core.key_size:
        shape += f" and {core.value_size}"
    if core.window:
        shape += f", a window of {core.window}"
    if core.sinks:
        shape += ", sinks"
    return f"{attention.backend(calls)} for {shape}: {compare(kernel, plain, inputs + sinks)}"


def delta_net(config: Config, folder: Path) -> str:
    importlib.import_module("megarl.training.mcore")  # before anything imports Megatron
    from megarl.models.mcore.delta_rule import FlashKernels, RunBounds, TorchKernels

    torch.manual_seed(0)
    lengths = [70, 1, 29]
    size = 128  # of a head
    runs = RunBounds(
        lengths, torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device())
    )

    def layer(kernels: FlashKernels | TorchKernels, inputs: Tensor, weight: Tensor, gates: Tensor) -> Tensor:
        """Runs a Gated DeltaNet layer with one key head and two value heads."""
        query, key, value = kernels.convolve(inputs, weight, runs).unflatten(1, (4, size)).split([1, 1, 2], 1)
        strength, rate = gates.sigmoid()
        return kernels.delta_rule(query, key, value, -rate.float() / 8, strength, runs)

    inputs = [
        torch.randn(sum(lengths), 4 * size),
        torch.randn(4 * size, 1, 4),
        torch.randn(2, sum(lengths), 2),
    ]
    fused, plain = (functools.partial(layer, kernels) for kernels in (FlashKernels(), TorchKernels()))
    return compare(fused, plain, inputs, limit=0.05)  # the fused kernels round several times


def compare(
    kernel: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    limit: float = _MAX_ERROR,
) -> str:
    """Raises a RunError if the outputs or gradients differ by `limit`, relative to the plain ones."""
    rounded = [tensor.to(device(), torch.bfloat16).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in rounded]
    got, expected = kernel(*rounded), plain(*exact)
    upstream = torch.randn_like(got)
    got.backward(upstream)
    expected.backward(upstream.double())
    gradients = [_relative_error(ours.grad, theirs.grad) for ours, theirs in zip(rounded, exact, strict=True)]
    errors = {"output error": _relative_error(got, expected), "gradient error": torch.stack(gradients).max()}
    return require_below(limit, {name: float(error) for name, error in errors.items()})


def _relative_error(got: Tensor | None, expected: Tensor | None) -> Tensor:
    assert got is not None and expected is not None, "an input has no gradient"
    return (got.detach() - expected.detach()).norm() / expected.detach().norm()
