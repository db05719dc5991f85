"""Attention over prefix trees, against a loop over single queries. FlashAttention's kernels are replaced."""

import itertools
import random

import pytest
import torch

from megarl.batch import Batch
from megarl.batch.packing import pack
from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.training.kernels.core_attention import AttentionBackend, CoreAttention, fused_attention_problem
from megarl.training.kernels.gathering import split_into_calls
from tests.support.branching import branching_batch
from tests.support.transformer_engine_on_cpu import flash_attention

TORCH_BACKENDS = [AttentionBackend.SDPA, AttentionBackend.FLASH]


@pytest.fixture(scope="module", autouse=True)
def flash_kernels_in_torch():
    flash_attention.install()


def one_query_at_a_time(query, key, value, packed, core, sinks):
    places = torch.arange(len(key)) if packed.keys is None else packed.keys
    outputs, group = [], torch.arange(core.heads) * core.kv_heads // core.heads
    for queries, keys in zip(packed.query_lengths, places.split(packed.key_lengths), strict=True):
        for position in range(len(keys) - queries, len(keys)):
            seen = keys[max(0, position + 1 - (core.window or len(keys))) : position + 1]
            weights = ((key[seen][:, group] * query[len(outputs)]).sum(2) * core.scale).exp()
            total = weights.sum(0) + (sinks.exp() if core.sinks else 0)
            outputs.append((weights[..., None] * value[seen][:, group]).sum(0) / total[:, None])
    return torch.stack(outputs)


def random_heads(packed, core):
    """Queries for a rank's own tokens, and keys and values for those of all ranks."""
    counts = [len(packed.tokens), packed.stream_length, packed.stream_length]
    shapes = zip(counts, core.shapes(1), strict=True)
    return [torch.randn(count, *shape, requires_grad=True) for count, shape in shapes]


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_outputs_and_gradients_equal_the_loops(backend, window, has_sinks):
    chance, call_counts = random.Random(0), set()
    torch.manual_seed(0)
    for seed, (shares, cp, sizes) in enumerate([(False, 1, (8, 8)), (True, 1, (12, 4)), (True, 2, (8, 16))]):
        packed = pack(branching_batch(seed, groups=1, episodes=2), share_prompts=shares, cp_size=cp)
        core = Core(4, chance.choice([1, 2, 4]), *sizes, Rope(()), 0.3, window, has_sinks)
        heads, calls = random_heads(packed, core), split_into_calls(packed)
        sinks = torch.randn(core.heads, requires_grad=True) if has_sinks else None
        outputs = [
            CoreAttention(core, 1, backend)(*heads, calls, sinks),
            one_query_at_a_time(*heads, packed, core, sinks),
        ]
        inputs, upstream = heads + [sinks] * has_sinks, torch.randn_like(outputs[0])
        results = [[output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs]
        torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)
        call_counts.add(len(calls))
    assert min(call_counts) == 1 < max(call_counts)


def allocations(function):
    """Its result, and the bytes that it holds after each allocation and release."""
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return result, list(
        itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")
    )


def group_with_one_prompt(rows, prompt, response):
    responses = [[row] * response for row in range(rows)]
    batch = Batch(
        group=[0] * rows, prompt_ids=[[1] * prompt] * rows, response_ids=responses, reward=[0] * rows
    )
    return pack(batch, share_prompts=True)


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_memory_follows_the_tokens_however_many_rows_share_them(backend):
    packed, core = group_with_one_prompt(16, prompt=96, response=2), Core(2, 2, 128, 128, Rope(()), 0.1)
    heads, calls = random_heads(packed, core), split_into_calls(packed)
    assert len(packed.keys) > 13 * len(packed.tokens)
    attention = CoreAttention(core, 1, backend)
    output, held = allocations(lambda: attention(*heads, calls))
    assert held[-1] < 1.05 * output.nbytes  # only the output is kept, and only once
    _, held = allocations(lambda: torch.autograd.grad(attention(*heads, calls).sum(), heads))
    # All gathered keys and values together would take 27 times the output, and their gradients as much.
    assert max(held) < 16 * output.nbytes


def test_no_call_has_more_keys_than_the_micro_batch_has_tokens():
    packed = group_with_one_prompt(16, prompt=8000, response=135)
    calls = split_into_calls(packed)
    assert (len(packed.tokens), len(packed.keys)) == (10_144, 130_144)
    assert max(len(runs.keys) for runs in calls) == 8134
    assert torch.equal(torch.cat([runs.keys for runs in calls]), packed.keys)


@pytest.mark.parametrize(
    ("size", "capability", "backend", "problem"),
    [
        (256, (8, 0), AttentionBackend.FLASH, None),
        (
            264,
            (9, 0),
            AttentionBackend.CUDNN,
            "fused attention with a sliding window supports head sizes up to 256",
        ),
        (
            64,
            (7, 5),
            AttentionBackend.FLASH,
            "fused attention needs compute capability 8.0, and this GPU has 7.5",
        ),
        (264, (7, 5), AttentionBackend.SDPA, None),
    ],
)
def test_the_reason_why_no_fused_kernel_fits_is_reported(monkeypatch, size, capability, backend, problem):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert fused_attention_problem([Core(2, 2, 64, size, Rope(()), 0.1, window=8)], backend) == problem


def test_heads_too_large_for_flash_attention_go_to_sdpa():
    core, calls = Core(4, 2, 512, 512, Rope(()), 1.0), split_into_calls(group_with_one_prompt(2, 4, 2))
    assert fused_attention_problem([core], AttentionBackend.CUDNN) is None
    assert CoreAttention(core, 1, AttentionBackend.CUDNN).backend(calls) == AttentionBackend.SDPA
