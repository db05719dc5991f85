"""Sequence packing: lays a micro-batch out as one stream of tokens, with no padding between rows.

A prefix that several rows share is in the stream only once (see `prefix_tree.py`). Take the prompt `1 2` with
the responses `3 6 7` and `3 4 5`. A row's last token predicts nothing, so it is not fed to the model:

    place in the stream   0  1  2  3  4
    token                 1  2  3  6  4
    position              0  1  2  3  3

The attention kernel gets *runs* of queries, each with its own list of keys. Here the first run is places 0-3,
with the keys 0-3. The second is place 4 alone, with the keys 0, 1, 2 and 4, so it does not see the other
response. The six response tokens `3 6 7 3 4 5` are predicted from the places `1 2 3 1 2 4`.

Context parallelism cuts the stream into 2 x cp chunks, and gives each rank one from either end, which evens
out the cost of attention. To the kernel, that is again just runs of queries with lists of keys.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megarl.batch.batch import Batch
from megarl.batch.prefix_tree import depth_first, token_bytes


@dataclass(frozen=True)
class Packed:
    """One context-parallel rank's part of the stream."""

    tokens: Tensor
    stream_length: int  # the number of tokens on all context-parallel ranks together
    positions: Tensor  # each token's position in its own row
    # Each run of queries attends causally to its keys, so that its last query sees all of them. A run's
    # key number j has the position j.
    query_lengths: list[int]
    key_lengths: list[int]
    # The keys of all runs, as indices into the concatenated `tokens` of all ranks. None if each run attends
    # only to itself, as in ordinary packing.
    keys: Tensor | None
    experts: Tensor | None  # for routing replay: [tokens, layers * top k], with -1 where they are unknown
    labels: Tensor | None  # each token's row of the `labels` given to `pack`, with -1 for padding
    # An output is a log-prob or a value. There is one for each `response_mask` token, in row order. With
    # `read_end`, one more follows for the end of each row.
    num_outputs: int
    owned_outputs: Tensor  # the indices of the outputs that this rank computes
    output_places: Tensor  # for each of those, the index in `tokens` whose hidden state gives it
    targets: Tensor  # for each of those, the token that is predicted
    # The same stream as the multi-token prediction layer sees it: without each row's first token, which has
    # no token before it. That token keeps its place, and has the position -1.
    for_mtp: "Packed | None" = None
    # Only `for_mtp` has this: the token before each, as an index like those of `keys`.
    predecessors: Tensor | None = None


@dataclass(frozen=True)
class _Segment:
    """Tokens that attend to the whole of `prefix`, and causally to one another."""

    span: range
    prefix: Tensor  # places in the stream


class _TokenStream:
    def __init__(self, expert_width: int) -> None:
        self.tokens: list[Tensor] = []
        self.experts: list[Tensor] = []
        self.labels: list[Tensor] = []
        self.segments: list[_Segment] = []
        self.expert_width = expert_width
        self.length = 0

    def append(self, tokens: Tensor, experts: Tensor | None, prefix: Tensor) -> Tensor:
        """Adds tokens that continue `prefix`, and returns the places of that prefix and of the new tokens."""
        span = range(self.length, self.length + len(tokens))
        self.tokens.append(tokens)
        if self.expert_width:
            unknown = torch.full((len(tokens), self.expert_width), -1, dtype=torch.int16)
            self.experts.append(unknown if experts is None else experts[: len(tokens)])
        self.segments.append(_Segment(span, prefix))
        self.length = span.stop
        return torch.cat([prefix, _indices([span])])


def pack(
    batch: Batch,
    *,
    share_prompts: bool = False,
    cp_size: int = 1,
    cp_rank: int = 0,
    multiple: int = 1,
    read_end: bool = False,
    expert_width: int = 0,
    labels: Sequence[Tensor] | None = None,
    for_mtp: bool = False,
) -> Packed:
    """Packs the batch, whose rows must all have a response, and returns the part of rank `cp_rank`.

    That part is padded to a positive multiple of `multiple`. `read_end` adds an output after each row's last
    token, for the critic. `expert_width` is layers * top k under routing replay, and otherwise 0.
    `labels` has `[tokens, any]` integers for each row, which say what its images put into each token. Rows
    share a token only if they label it alike.
    """
    stream = _TokenStream(expert_width)
    output_places, targets = _add_rows(stream, batch, labels, share_prompts, read_end)
    chunk_count = 2 * cp_size if cp_size > 1 else 1
    unit = math.lcm(chunk_count, cp_size * multiple)
    padding = torch.zeros(-stream.length % unit if stream.length else unit, dtype=torch.int32)
    stream.append(padding, None, prefix=torch.arange(0))
    if labels:
        stream.labels.append(torch.full((len(padding), labels[0].shape[1]), -1))

    size = stream.length // chunk_count
    chunks = [
        [range(index * size, (index + 1) * size) for index in sorted({rank, chunk_count - 1 - rank})]
        for rank in range(cp_size)
    ]
    # `by_rank` lists the stream's places rank by rank, and `gathered_index` is the inverse of that order.
    by_rank = _indices([chunk for of_rank in chunks for chunk in of_rank])
    gathered_index = by_rank.argsort()
    local = by_rank.chunk(cp_size)[cp_rank]

    def runs(segments: list[_Segment]) -> dict[str, Any]:
        query_lengths, key_lengths, keys = _runs(segments, chunks[cp_rank])
        needs_keys = cp_size > 1 or query_lengths != key_lengths
        gathered_keys = gathered_index[keys] if needs_keys else None
        return {"query_lengths": query_lengths, "key_lengths": key_lengths, "keys": gathered_keys}

    positions = _indices([range(len(s.prefix), len(s.prefix) + len(s.span)) for s in stream.segments])
    owned = (gathered_index[output_places] // len(local) == cp_rank).nonzero().flatten()
    packed = Packed(
        tokens=torch.cat(stream.tokens)[local].long(),
        stream_length=stream.length,
        positions=positions[local],
        **runs(stream.segments),
        experts=torch.cat(stream.experts)[local] if expert_width else None,
        labels=torch.cat(stream.labels)[local] if labels else None,
        num_outputs=len(output_places),
        owned_outputs=owned,
        output_places=gathered_index[output_places[owned]] % len(local),
        targets=targets[owned].long(),
    )
    if not for_mtp:
        return packed
    shifted = replace(
        packed,
        positions=packed.positions - 1,
        **runs(list(_without_first_tokens(stream.segments))),
        predecessors=gathered_index[_predecessors(stream)[local]],
    )
    return replace(packed, for_mtp=shifted)


def _runs(segments: list[_Segment], chunks: list[range]) -> tuple[list[int], list[int], Tensor]:
    """Returns the query and key lengths of the runs in these chunks, and their keys' places."""
    query_lengths = []
    key_lengths = []
    keys = []
    for chunk in chunks:
        for segment in segments:
            queries = range(max(chunk.start, segment.span.start), min(chunk.stop, segment.span.stop))
            if queries:
                own_keys = range(segment.span.start, queries.stop)
                query_lengths.append(len(queries))
                key_lengths.append(len(segment.prefix) + len(own_keys))
                keys += [segment.prefix, _indices([own_keys])]
    return query_lengths, key_lengths, torch.cat(keys)


def _without_first_tokens(segments: list[_Segment]) -> Iterator[_Segment]:
    """Cuts each row's first token off into a segment that no other token attends to."""
    for segment in segments:
        if len(segment.prefix):
            yield _Segment(segment.span, segment.prefix[1:])
        else:
            yield from (_Segment(span, segment.prefix) for span in (segment.span[:1], segment.span[1:]))


def _predecessors(stream: _TokenStream) -> Tensor:
    """Returns, for each place, that of the token before it in its row. A first token gets its own."""
    places = torch.arange(stream.length) - 1
    for segment in stream.segments:
        if segment.span:
            places[segment.span.start] = segment.prefix[-1] if len(segment.prefix) else segment.span.start
    return places


def _add_rows(
    stream: _TokenStream, batch: Batch, labels: Sequence[Tensor] | None, share_prompts: bool, read_end: bool
) -> tuple[Tensor, Tensor]:
    """Appends the rows, and returns each output's place in the stream and its target."""
    prompts, responses = batch.prompt_ids.rows(), batch.response_ids.rows()
    experts: list[Tensor | None] = [None] * len(batch)
    if stream.expert_width:
        experts = [row.view(-1, stream.expert_width) for row in batch.routed_experts.rows()]
    # Nothing is predicted from a response's last token, so it is fed only to read a value after it.
    inputs = [
        torch.cat([prompt, response if read_end else response[:-1]])
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    # Each row comes with the number of tokens that it shares with the previous one.
    order = [(row, 0) for row in range(len(batch))]
    if share_prompts:  # two rows do not share a token that the engine routed to different experts
        rows = zip(inputs, experts, *([labels] if labels else []), strict=True)
        order = list(depth_first([token_bytes(*row) for row in rows]))
    places: dict[int, Tensor] = {}  # for each row, the places from its last prompt token on
    path = torch.arange(0)
    for row, shared in order:
        routes = experts[row]
        path = stream.append(inputs[row][shared:], None if routes is None else routes[shared:], path[:shared])
        if labels:
            stream.labels.append(labels[row][shared : len(inputs[row])])
        places[row] = path[len(prompts[row]) - 1 :]
    output_places = [places[row][: len(mask)][mask] for row, mask in enumerate(batch.response_mask.rows())]
    targets = batch.response_ids.values[batch.response_mask.values]
    if read_end:
        output_places += [places[row][-1:] for row in range(len(batch))]
        targets = torch.cat([targets, targets.new_zeros(len(batch))])
    return torch.cat([torch.arange(0), *output_places]), targets


def _indices(ranges: list[range]) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop) for span in ranges])
