"""Finds the prefixes that rows share, so that each is computed only once.

The rows `1 2 3 6 7` and `1 2 3 4 5`, with the prompt `1 2`, form this prefix tree:

    [1 2] -- [3] --+-- [6 7]
                   +-- [4 5]

Each bracket is an *edge*, and a row's *path* is its edges from the root. The two rows have 10 tokens, and
their distinct edges only 7. Paths are small, so the controller plans micro-batches with them and never reads
the tokens. Sharing depends only on the tokens and their images being equal, so the rows may be of different
groups.
"""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from megarl.batch.batch import Batch
from megarl.batch.remote_fields import RemoteRagged

# A hash of all tokens from the root to the edge's end, and the edge's own length.
type Edge = tuple[int, int]
type TreePath = tuple[Edge, ...]


def token_bytes(tokens: Tensor, *others: Tensor | None) -> np.ndarray:
    """Returns `[tokens, bytes]`: for each token, all that must be equal for two rows to share it.

    That is its id, and its row in each of `others`: its experts under routing replay, and its image.
    """
    parts = [tokens[:, None], *(other[: len(tokens)] for other in others if other is not None)]
    return np.concatenate([np.ascontiguousarray(part.numpy()).view(np.uint8) for part in parts], axis=1)


def depth_first(rows: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Visits rows from `token_bytes` in the depth-first order of their prefix tree.

    Yields each row's index, and how many tokens it shares with the previous row. No earlier row shares more.
    A row comes after the rows that it is a prefix of.
    """
    previous = None
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes(), reverse=True):
        yield index, 0 if previous is None else _common_length(previous, rows[index])
        previous = rows[index]


def row_paths(batch: Batch) -> list[TreePath]:
    """Returns each row's path in its group's tree. Rows cost at most the tokens of their distinct edges."""
    stored = batch.response_ids
    if isinstance(stored, RemoteRagged) and "paths" in stored.summaries:
        return stored.summaries["paths"]
    groups = defaultdict(list)
    for row, group in enumerate(batch.group.tolist()):
        groups[group].append(row)
    prompts, responses = batch.prompt_ids.rows(), batch.response_ids.rows()
    experts = _experts_by_token(batch)
    paths: dict[int, TreePath] = {}
    for rows in groups.values():
        has_images = any(batch.images[row] for row in rows)
        encoded = []
        for row in rows:
            tokens = torch.cat([prompts[row], responses[row]])
            images = _image_hashes(batch, row, len(tokens)) if has_images else None
            encoded.append(token_bytes(tokens, experts[row], images))
        paths.update(zip(rows, _paths(encoded, len(prompts[rows[0]])), strict=True))
    return [paths[row] for row in range(len(batch))]


def _image_hashes(batch: Batch, row: int, length: int) -> Tensor:
    """Returns `[tokens, 1]`: a hash of each image's path where its span starts, and 0 elsewhere.

    Without spans, all the images count as being at the row's start, which never overstates what rows share.
    """
    images, spans = batch.images[row], batch.image_spans[row]
    by_start = {0: "\0".join(images)} if images else {}
    if spans:
        by_start = {start: image for image, (start, _) in zip(images, spans, strict=True)}
    hashes = torch.zeros(length, 1, dtype=torch.int64)
    for start, name in by_start.items():
        digest = hashlib.blake2b(os.fsencode(name), digest_size=8).digest()
        hashes[start : start + 1] = int.from_bytes(digest, signed=True)
    return hashes


def _experts_by_token(batch: Batch) -> Sequence[Tensor | None]:
    """Returns each row's experts as `[tokens, layers * top k]`, filled with -1 if the row has none."""
    if "routed_experts" not in batch:
        return [None] * len(batch)
    lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
    rows = list(zip(batch.routed_experts.rows(), lengths, strict=True))
    width = max((len(flat) // length for flat, length in rows if length), default=0)
    return [
        flat.view(length, width) if len(flat) == length * width else flat.new_full((length, width), -1)
        for flat, length in rows
    ]


def _paths(rows: Sequence[np.ndarray], prompt_length: int) -> list[TreePath]:
    """Returns each row's path. An edge ends wherever the row branches off from another.

    An edge also ends at `prompt_length`, so that groups with the same prompt begin with the same edge.
    """
    order, shared = zip(*depth_first(rows), strict=True)
    with_earlier = _branch_depths(shared[1:])
    with_later = _branch_depths(shared[:0:-1])[::-1]
    paths: list[TreePath] = [()] * len(rows)
    for index, earlier, later in zip(order, with_earlier, with_later, strict=True):
        row = rows[index]
        paths[index] = _edges(row, sorted({0, min(prompt_length, len(row)), *earlier, *later, len(row)}))
    return paths


def _branch_depths(shared: Sequence[int]) -> list[list[int]]:
    """Returns the depths at which each row branches off from earlier ones, given what neighbours share."""
    depths: list[list[int]] = [[]]
    for length in shared:
        depths.append([*(depth for depth in depths[-1] if depth < length), length])
    return depths


def _edges(row: np.ndarray, cuts: list[int]) -> TreePath:
    digest, edges = hashlib.blake2b(digest_size=8), []
    for start, end in itertools.pairwise(cuts):
        digest.update(row[start:end].tobytes())
        edges.append((int.from_bytes(digest.digest()), end - start))
    return tuple(edges)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).ravel()
    return int(differs.argmax()) // first.shape[1] if differs.any() else length
