"""The kernels of `sparse_torch.py` in Triton. They read the selected keys in place, and copy none.

All tensors are contiguous, except that the rows of `keys` may be the start of longer rows.
"""

# Triton takes an annotation for the argument's type on the device, so only constants have one.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

SLICE_TOKENS = 512
INDEX_TILE = {"TOKENS": 64, "KEYS": 128, "num_warps": 4}
DOT_TILE = {"HEADS": 64, "SLOTS": 128, "SIZE": 64, "num_warps": 4}
SUM_TILE = {"HEADS": 64, "SLOTS": 64, "SIZE": 128, "num_warps": 4}
ADD_TILE = {"HEADS": 64, "SLOTS": 128, "SIZE": 64, "num_warps": 4}


def index_scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    tokens, heads, size = query.shape
    scores = weights.new_empty(tokens, len(keys))
    grid = (triton.cdiv(tokens, INDEX_TILE["TOKENS"]), triton.cdiv(len(keys), INDEX_TILE["KEYS"]))
    padded_size = max(16, triton.next_power_of_2(size))
    index_kernel[grid](
        query, weights, keys, scores, tokens, len(keys), heads, size, padded_size, **INDEX_TILE
    )
    return scores


def dot_with_keys(heads: Tensor, keys: Tensor, selected: Tensor, scale: float, unused: float) -> Tensor:
    tokens, head_count, size = heads.shape
    slots = selected.shape[1]
    products = heads.new_empty(tokens, head_count, slots, dtype=torch.float32)
    grid = (triton.cdiv(head_count, DOT_TILE["HEADS"]), triton.cdiv(slots, DOT_TILE["SLOTS"]), tokens)
    sizes = (head_count, slots, size, keys.stride(0))
    dot_kernel[grid](heads, keys, selected, products, scale, unused, *sizes, **DOT_TILE)
    return products


def sum_of_keys(weights: Tensor, keys: Tensor, selected: Tensor) -> Tensor:
    tokens, head_count, slots = weights.shape
    size = keys.shape[1]
    sums = keys.new_empty(tokens, head_count, size)
    grid = (triton.cdiv(head_count, SUM_TILE["HEADS"]), triton.cdiv(size, SUM_TILE["SIZE"]), tokens)
    sum_kernel[grid](weights, keys, selected, sums, head_count, slots, size, keys.stride(0), **SUM_TILE)
    return sums


def add_to_keys(totals: Tensor, weights: Tensor, heads: Tensor, selected: Tensor) -> None:
    tokens, head_count, slots = weights.shape
    size = totals.shape[1]
    grid = (triton.cdiv(size, ADD_TILE["SIZE"]), triton.cdiv(slots, ADD_TILE["SLOTS"]), tokens)
    add_kernel[grid](totals, weights, heads, selected, head_count, slots, size, **ADD_TILE)


@triton.jit
def _tile(matrix, rows, row_count, columns, column_count, row_stride):
    """Returns the addresses of a tile of a matrix, and which of them are inside it."""
    inside = (rows < row_count)[:, None] & (columns < column_count)[None, :]
    return matrix + rows[:, None] * row_stride + columns[None, :], inside


@triton.jit
def _load(matrix, rows, row_count, columns, column_count, row_stride):
    addresses, inside = _tile(matrix, rows, row_count, columns, column_count, row_stride)
    return tl.load(addresses, mask=inside, other=0)


@triton.jit
def _selected_rows(keys, selected, slot, slots, columns, size, row_stride):
    """Returns the addresses of the keys in some of one token's slots, and which of them are used."""
    rows = tl.load(selected + slot, mask=slot < slots, other=-1).to(tl.int64)
    used = (rows >= 0)[:, None] & (columns < size)[None, :]
    return keys + rows[:, None] * row_stride + columns[None, :], used


@triton.jit(do_not_specialize=["tokens", "key_count"])
def index_kernel(
    query,
    weights,
    keys,
    scores,
    tokens,
    key_count,
    head_count,
    size,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    KEYS: tl.constexpr,
):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    key = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    channel = tl.arange(0, SIZE)
    key_tile = _load(keys, key, key_count, channel, size, size)
    total = tl.zeros((TOKENS, KEYS), tl.float32)
    for head in range(head_count):
        query_tile = _load(query + head * size, token, tokens, channel, size, head_count * size)
        weight = tl.load(weights + token * head_count + head, mask=token < tokens, other=0)
        total += tl.maximum(tl.dot(query_tile, tl.trans(key_tile)), 0) * weight[:, None]
    visible = key[None, :] <= token[:, None] + key_count - tokens
    addresses, inside = _tile(scores, token, tokens, key, key_count, key_count)
    tl.store(addresses, tl.where(visible, total, -float("inf")), mask=inside)


@triton.jit
def dot_kernel(
    heads,
    keys,
    selected,
    products,
    scale,
    unused,
    head_count,
    slots,
    size,
    key_stride,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
):
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    slot = tl.program_id(1) * SLOTS + tl.arange(0, SLOTS)
    token = tl.program_id(2)
    heads += token * head_count * size
    selected += token * slots
    total = tl.zeros((HEADS, SLOTS), tl.float32)
    for start in range(0, size, SIZE):
        channel = start + tl.arange(0, SIZE)
        rows, used = _selected_rows(keys, selected, slot, slots, channel, size, key_stride)
        key_tile = tl.load(rows, mask=used, other=0)
        total = tl.dot(_load(heads, head, head_count, channel, size, size), tl.trans(key_tile), total)
    is_used = tl.load(selected + slot, mask=slot < slots, other=-1) >= 0
    addresses, inside = _tile(products + token * head_count * slots, head, head_count, slot, slots, slots)
    tl.store(addresses, tl.where(is_used[None, :], total * scale, unused), mask=inside)


@triton.jit
def sum_kernel(
    weights,
    keys,
    selected,
    sums,
    head_count,
    slots,
    size,
    key_stride,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
):
    head = tl.program_id(0) * HEADS + tl.arange(0, HEADS)
    channel = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    token = tl.program_id(2)
    weights += token * head_count * slots
    selected += token * slots
    total = tl.zeros((HEADS, SIZE), tl.float32)
    for start in range(0, slots, SLOTS):
        slot = start + tl.arange(0, SLOTS)
        rows, used = _selected_rows(keys, selected, slot, slots, channel, size, key_stride)
        key_tile = tl.load(rows, mask=used, other=0)
        total = tl.dot(_load(weights, head, head_count, slot, slots, slots), key_tile, total)
    addresses, inside = _tile(sums + token * head_count * size, head, head_count, channel, size, size)
    tl.store(addresses, total.to(sums.dtype.element_ty), mask=inside)


@triton.jit
def add_kernel(
    totals,
    weights,
    heads,
    selected,
    head_count,
    slots,
    size,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
):
    channel = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    slot = tl.program_id(1) * SLOTS + tl.arange(0, SLOTS)
    token = tl.program_id(2)
    weights += token * head_count * slots
    heads += token * head_count * size
    total = tl.zeros((SLOTS, SIZE), tl.float32)
    for start in range(0, head_count, HEADS):
        head = start + tl.arange(0, HEADS)
        weight_tile = _load(weights, head, head_count, slot, slots, slots)
        total = tl.dot(tl.trans(weight_tile), _load(heads, head, head_count, channel, size, size), total)
    rows, used = _selected_rows(totals, selected + token * slots, slot, slots, channel, size, size)
    tl.atomic_add(rows, total, mask=used, sem="relaxed")
