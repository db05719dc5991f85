"""Attention over SGLang's KV cache, in plain torch. A *slot* is a token's row in that cache."""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

# Reading a key from the cache takes about as long as scoring it for this many requests.
_SCORES_PER_READ = 8


class DecodeAttention:
    """Attends from each request's newest token. One object serves all like layers of a decoding step.

    Requests that share much, as a group's samples share their prompt, attend to one list of all their keys,
    under a mask. Each key is then read once. Otherwise each request gets a list of its own.
    """

    def __init__(self, slots: Tensor, lengths: Tensor, window: int | None, group: int, dtype: torch.dtype):
        """`slots` has a row for each request. `group` is the number of query heads to a key-value head."""
        requests, longest = slots.shape
        last = lengths - 1
        visible = visible_keys(last, longest, window)
        # Padding repeats a request's last token: other slots may hold anything, NaN included.
        slots = slots.where(visible, slots.gather(1, last[:, None]))
        distinct, places = slots.unique(return_inverse=True)
        if len(distinct) * (1 + requests / _SCORES_PER_READ) < slots.numel():
            slots = distinct[None]
            visible = visible.new_zeros(requests, len(distinct)).scatter_(1, places, True)
        self._lists = len(slots)
        self._slots = slots.flatten()
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        self._mask = mask.repeat_interleave(group, dim=0).view(self._lists, 1, -1, mask.shape[1])

    def __call__(
        self, query: Tensor, k_cache: Tensor, v_cache: Tensor, sinks: Tensor | None, scale: float
    ) -> Tensor:
        """`query` and the result are `[requests, heads, size]`. `sinks` has a score for each head."""
        lists, kv_heads = self._lists, k_cache.shape[1]
        requests = len(query) // lists
        keys, values = (
            cache.index_select(0, self._slots).view(lists, -1, *cache.shape[1:]).transpose(1, 2)
            for cache in (k_cache, v_cache)
        )
        # The query heads of one key-value head, of all of a list's requests, form a sequence of queries.
        queries = query.view(lists, requests, kv_heads, -1, query.shape[2]).transpose(1, 2).flatten(2, 3)
        if sinks is not None:
            sinks = sinks.view(kv_heads, -1, 1).repeat(1, requests, 1)
        attended = _attend(queries, keys, values, self._mask, sinks, scale)
        return attended.unflatten(2, (requests, -1)).transpose(1, 2).reshape(*query.shape[:2], -1)


def extend_attention(
    query: Tensor, keys: Tensor, values: Tensor, window: int | None, sinks: Tensor | None, scale: float
) -> Tensor:
    """Attends from one request's last tokens. The tensors are `[tokens, heads, size]`."""
    count, length = len(query), len(keys)
    query, keys, values = (heads.transpose(0, 1)[None] for heads in (query, keys, values))
    if count == length and sinks is None and window is None:
        attended = scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=scale, enable_gqa=True
        )
    else:
        visible = visible_keys(torch.arange(length - count, length), length, window)
        mask = query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        attended = _attend(query, keys, values, mask, None if sinks is None else sinks[:, None, None], scale)
    return attended[0].transpose(0, 1)


def visible_keys(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """Returns which keys a query at each position attends to. SGLang's window excludes the query's own."""
    distance = positions[:, None] - torch.arange(keys)
    return distance >= 0 if window is None else (distance >= 0) & (distance <= window)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None, scale: float
) -> Tensor:
    if sinks is not None:  # one more key and value, both zero, whose score the mask supplies
        keys, values = (pad(tensor, (0, 0, 0, 1)) for tensor in (keys, values))
        mask = pad(mask.expand(*query.shape[:-1], -1), (0, 1))
        mask[..., -1:] = sinks
    return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)
