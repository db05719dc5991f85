"""The CPU engine's attention and linear layer, against plain loops in float64."""

import pytest
import torch

from megarl.engines.cpu.attention import DecodeAttention, extend_attention
from megarl.engines.cpu.linear import linear

HEADS, KV_HEADS, KEY_SIZE, VALUE_SIZE, SCALE = 6, 2, 8, 4, 0.3


def attend_naively(query, keys, values, window, sinks):
    """One token's heads attend to `[tokens, heads, size]` keys and values, of which the last is its own."""
    first = 0 if window is None else max(0, len(keys) - 1 - window)
    outputs = []
    for head in range(HEADS):
        kv_head = head // (HEADS // KV_HEADS)
        weights = (keys[first:, kv_head].double() @ query[head].double() * SCALE).exp()
        total = weights.sum() + (0 if sinks is None else sinks[head].exp())
        outputs.append(weights / total @ values[first:, kv_head].double())
    return torch.stack(outputs).float()


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize(("shared", "lists"), [(0, 5), (40, 1)])
def test_decoding_reads_each_requests_own_keys_and_no_others(shared, lists, window, has_sinks):
    torch.manual_seed(0)
    lengths = torch.tensor([41, 47, 43, 50, 41])
    slots = torch.randperm(250).view(5, 50)
    slots[:, :shared] = slots[0, :shared]
    k_cache, v_cache = (torch.full((250, KV_HEADS, size), torch.nan) for size in (KEY_SIZE, VALUE_SIZE))
    used = [row[:length] for row, length in zip(slots, lengths, strict=True)]
    for cache in (k_cache, v_cache):
        cache[torch.cat(used)] = torch.randn(int(lengths.sum()), *cache.shape[1:])
    query, sinks = torch.randn(5, HEADS, KEY_SIZE), torch.randn(HEADS) if has_sinks else None
    attention = DecodeAttention(slots, lengths, window, HEADS // KV_HEADS, torch.float32)
    assert attention._lists == lists
    expected = [
        attend_naively(heads, k_cache[own], v_cache[own], window, sinks)
        for heads, own in zip(query, used, strict=True)
    ]
    torch.testing.assert_close(attention(query, k_cache, v_cache, sinks, SCALE), torch.stack(expected))


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("cached", [0, 5])
def test_a_prefill_attends_causally_after_its_cached_tokens(cached, window, has_sinks):
    torch.manual_seed(0)
    keys, values = torch.randn(12, KV_HEADS, KEY_SIZE), torch.randn(12, KV_HEADS, VALUE_SIZE)
    query, sinks = torch.randn(12 - cached, HEADS, KEY_SIZE), torch.randn(HEADS) if has_sinks else None
    expected = [
        attend_naively(heads, keys[:end], values[:end], window, sinks)
        for end, heads in enumerate(query, cached + 1)
    ]
    attended = extend_attention(query, keys, values, window, sinks, SCALE)
    torch.testing.assert_close(attended, torch.stack(expected))


@pytest.mark.parametrize("outputs", [32, 96, 50])
@pytest.mark.parametrize("rows", [0, 1, 4, 11, 12, 64, 65])
def test_a_linear_layer_is_right_for_any_number_of_rows(rows, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, 48)[:, :24], torch.randn(outputs, 24), torch.randn(outputs)
    product = (x.double() @ weight.double().T).float()
    assert linear(x, weight).is_contiguous()
    torch.testing.assert_close(linear(x, weight), product)
    torch.testing.assert_close(linear(x, weight, bias), product + bias)
