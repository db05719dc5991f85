"""Finds the prefixes that rows share. Tokens decide this, and not groups or episodes."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from megarl.batch.batch import Batch
from megarl.batch.remote_fields import RemoteRagged

# A stretch of tokens in a prefix tree: a hash of all tokens up to its end, and its length.
type Edge = tuple[int, int]
type Path = tuple[Edge, ...]  # a row, from the root on


def spell(tokens: Tensor, experts: Tensor | None = None) -> np.ndarray:
    """A line of bytes for each token, which holds all that must be equal for rows to share it."""
    parts = [tokens[:, None]] if experts is None else [tokens[:, None], experts[: len(tokens)]]
    return np.concatenate([np.ascontiguousarray(part.numpy()).view(np.uint8) for part in parts], axis=1)


def depth_first(rows: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Each spelt row's index, with how many tokens it shares with the one before: the most with any so far.

    A row comes after those that continue it.
    """
    previous = None
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes(), reverse=True):
        yield index, 0 if previous is None else _common_length(previous, rows[index])
        previous = rows[index]


def row_paths(batch: Batch) -> list[Path]:
    """Each row's path in its group's tree. A set of rows takes no more tokens than its distinct edges."""
    stored = batch.response_ids
    if isinstance(stored, RemoteRagged) and "paths" in stored.summaries:
        return stored.summaries["paths"]
    groups = defaultdict(list)
    for row, group in enumerate(batch.group.tolist()):
        groups[group].append(row)
    prompts, responses = batch.prompt_ids.rows(), batch.response_ids.rows()
    experts = _experts_by_token(batch)
    found: dict[int, Path] = {}
    for rows in groups.values():
        spelt = [spell(torch.cat([prompts[row], responses[row]]), experts[row]) for row in rows]
        found.update(zip(rows, _paths(spelt, len(prompts[rows[0]])), strict=True))
    return [found[row] for row in range(len(batch))]


def _experts_by_token(batch: Batch) -> Sequence[Tensor | None]:
    """`[tokens, layers * top k]` for each row, with -1 for one that has none."""
    if "routed_experts" not in batch:
        return [None] * len(batch)
    lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
    rows = list(zip(batch.routed_experts.rows(), lengths, strict=True))
    width = max((len(flat) // length for flat, length in rows if length), default=0)
    return [
        flat.view(length, width) if len(flat) == length * width else flat.new_full((length, width), -1)
        for flat, length in rows
    ]


def _paths(rows: Sequence[np.ndarray], first_cut: int) -> list[Path]:
    """The spelt rows as paths in their tree. A path's size follows the branchings, and not the tokens.

    No edge reaches over `first_cut`, so that trees which are equal up to there begin with equal edges.
    """
    order, shared = zip(*depth_first(rows), strict=True)
    with_earlier = _forks(shared[1:])
    with_later = _forks(shared[:0:-1])[::-1]
    found: list[Path] = [()] * len(rows)
    for index, earlier, later in zip(order, with_earlier, with_later, strict=True):
        row = rows[index]
        found[index] = _edges(row, sorted({0, min(first_cut, len(row)), *earlier, *later, len(row)}))
    return found


def _forks(shared: Sequence[int]) -> list[list[int]]:
    """From what each row shares with the next, the depths at which each parts from those before it."""
    forks: list[list[int]] = [[]]
    for length in shared:
        forks.append([*(depth for depth in forks[-1] if depth < length), length])
    return forks


def _edges(row: np.ndarray, cuts: list[int]) -> Path:
    digest, edges = hashlib.blake2b(digest_size=8), []
    for start, end in itertools.pairwise(cuts):
        digest.update(row[start:end].tobytes())
        edges.append((int.from_bytes(digest.digest()), end - start))
    return tuple(edges)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).ravel()
    return int(differs.argmax()) // first.shape[1] if differs.any() else length
