"""Lays a micro-batch out as one stream of tokens, with no padding between rows.

A prefix that several rows share stands in the stream once, so the stream is their prefix tree. Context
parallelism cuts it into 2 x cp chunks and gives each rank one from either end, which evens out attention.
Both come down to the same thing for the attention kernel: runs of queries, each with a list of keys.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.batch.batch import Batch
from megarl.batch.prefix_tree import depth_first, spell


@dataclass(frozen=True)
class Packed:
    """One context-parallel rank's part of the stream."""

    tokens: Tensor
    stream_length: int  # the tokens of all ranks' parts
    positions: Tensor
    # Each run of queries attends causally to its keys, the last query to all of them. Key j has position j.
    query_lengths: list[int]
    key_lengths: list[int]
    keys: Tensor | None  # places in all ranks' parts, laid end to end; None if they are just the queries
    experts: Tensor | None  # [tokens, layers * top k]; -1 where the engine did not say
    # The outputs are those before each response_mask token in row order, then any after each row's end.
    num_outputs: int
    owned_outputs: Tensor  # the outputs that this rank computes,
    output_places: Tensor  # the places in `tokens` at which it does,
    targets: Tensor  # and the tokens that they predict


@dataclass(frozen=True)
class _Segment:
    """Tokens that attend to the whole of `prefix`, and causally to one another."""

    span: range
    prefix: Tensor  # places in the stream


class _TokenStream:
    def __init__(self, expert_width: int) -> None:
        self.tokens: list[Tensor] = []
        self.experts: list[Tensor] = []
        self.segments: list[_Segment] = []
        self.expert_width = expert_width
        self.length = 0

    def append(self, tokens: Tensor, experts: Tensor | None, prefix: Tensor) -> Tensor:
        """Returns the places of the prefix and the tokens."""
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
) -> Packed:
    """Packs rows that have a response. Each rank's part is a multiple of `multiple` long, and not empty."""
    stream = _TokenStream(expert_width)
    reads, targets = _add_rows(stream, batch, share_prompts, read_end)
    chunk_count = 2 * cp_size if cp_size > 1 else 1
    unit = math.lcm(chunk_count, cp_size * multiple)
    padding = torch.zeros(-stream.length % unit if stream.length else unit, dtype=torch.int32)
    stream.append(padding, None, prefix=torch.arange(0))

    size = stream.length // chunk_count
    chunks = [
        [range(index * size, (index + 1) * size) for index in sorted({rank, chunk_count - 1 - rank})]
        for rank in range(cp_size)
    ]
    order = _indices([chunk for of_rank in chunks for chunk in of_rank])
    place, local = order.argsort(), order.chunk(cp_size)[cp_rank]

    runs = [
        (len(queries), segment.prefix, range(segment.span.start, queries.stop))
        for chunk in chunks[cp_rank]
        for segment in stream.segments
        if (queries := range(max(chunk.start, segment.span.start), min(chunk.stop, segment.span.stop)))
    ]
    plain = cp_size == 1 and not any(len(prefix) for _, prefix, _ in runs)
    keys = [places for _, prefix, own in runs for places in (prefix, _indices([own]))]
    positions = _indices([range(len(s.prefix), len(s.prefix) + len(s.span)) for s in stream.segments])
    owned = (place[reads] // len(local) == cp_rank).nonzero().flatten()
    return Packed(
        tokens=torch.cat(stream.tokens)[local].long(),
        stream_length=stream.length,
        positions=positions[local],
        query_lengths=[count for count, _, _ in runs],
        key_lengths=[len(prefix) + len(own) for _, prefix, own in runs],
        keys=None if plain else place[torch.cat(keys)],
        experts=torch.cat(stream.experts)[local] if expert_width else None,
        num_outputs=len(reads),
        owned_outputs=owned,
        output_places=place[reads[owned]] % len(local),
        targets=targets[owned].long(),
    )


def _add_rows(
    stream: _TokenStream, batch: Batch, share_prompts: bool, read_end: bool
) -> tuple[Tensor, Tensor]:
    """Appends the rows, and gives each output's place in the stream and its target."""
    prompts, responses = batch.prompt_ids.rows(), batch.response_ids.rows()
    experts: list[Tensor | None] = [None] * len(batch)
    if stream.expert_width:
        experts = [row.view(-1, stream.expert_width) for row in batch.routed_experts.rows()]
    # Nothing is predicted from a response's last token, so it is fed only to read a value after it.
    inputs = [
        torch.cat([prompt, response if read_end else response[:-1]])
        for prompt, response in zip(prompts, responses, strict=True)
    ]
    order = [(row, 0) for row in range(len(batch))]
    if share_prompts:  # a token that the engine routed differently in two rows is not the same in both
        order = list(depth_first([spell(*row) for row in zip(inputs, experts, strict=True)]))
    places: dict[int, Tensor] = {}  # of a row's last prompt token and its response
    path = torch.arange(0)
    for row, shared in order:
        routes = experts[row]
        path = stream.append(inputs[row][shared:], None if routes is None else routes[shared:], path[:shared])
        places[row] = path[len(prompts[row]) - 1 :]
    reads = [places[row][: len(mask)][mask] for row, mask in enumerate(batch.response_mask.rows())]
    targets = batch.response_ids.values[batch.response_mask.values]
    if read_end:
        reads += [places[row][-1:] for row in range(len(batch))]
        targets = torch.cat([targets, targets.new_zeros(len(batch))])
    return torch.cat([torch.arange(0), *reads]), targets


def _indices(ranges: list[range]) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop) for span in ranges])
