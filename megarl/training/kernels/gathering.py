"""Attention over keys that are gathered for each run, in memory that follows the micro-batch's tokens.

The kernels need each run's keys side by side, so a prefix that 16 rows share is copied 16 times. Two rules
keep those copies small. A kernel call takes no more keys than the micro-batch has tokens. And no copy is
kept for the backward pass, which gathers each call's keys again.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from megarl.batch.packing import Packed
from megarl.training.kernels.torch_attention import AttentionRuns

type Kernel = Callable[[Tensor, Tensor, Tensor, AttentionRuns], Tensor]


def split_into_calls(packed: Packed) -> list[AttentionRuns]:
    """Splits a micro-batch's runs into kernel calls, none of which has more keys than it has tokens."""
    if packed.keys is None:
        return [AttentionRuns.of(packed.query_lengths, packed.key_lengths)]
    spans = list(_spans(packed.key_lengths, limit=packed.stream_length))
    keys = packed.keys.split([sum(packed.key_lengths[span]) for span in spans])
    return [
        AttentionRuns.of(packed.query_lengths[span], packed.key_lengths[span], span_keys)
        for span, span_keys in zip(spans, keys, strict=True)
    ]


def _spans(lengths: list[int], limit: int) -> Iterator[slice]:
    """Groups consecutive lengths so that each group's sum is at most `limit`, as each length is."""
    first, total = 0, 0
    for index, length in enumerate(lengths):
        if total + length > limit:
            yield slice(first, index)
            first, total = index, 0
        total += length
    yield slice(first, len(lengths))


def attend_gathered(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, calls: list[AttentionRuns]
) -> Tensor:
    """Gathers each call's keys and values, and runs the kernel on them.

    `key` and `value` hold each token of the stream once. `kernel` must save its inputs for the backward pass
    unchanged, so that they can be recognised and freed.
    """
    saved = _ReplaceableSavedTensors()
    counts = [sum(runs.query_lengths) for runs in calls]

    def attend(call_queries: Tensor, runs: AttentionRuns) -> Tensor:
        assert runs.keys is not None
        gathered = [heads.index_select(0, runs.keys) for heads in (key, value)]
        with saved:
            output = kernel(call_queries, gathered[0], gathered[1], runs)
        for copy, heads in zip(gathered, (key, value), strict=True):
            saved.replace(copy, functools.partial(heads.detach().index_select, 0, runs.keys))
        return output

    if len(calls) == 1:
        return attend(query, calls[0])
    outputs = [attend(*call) for call in zip(query.split(counts), calls, strict=True)]
    joined = torch.cat(outputs)
    # The kernels save their outputs and the next layer saves the joined one, which can serve both.
    for output, part in zip(outputs, joined.detach().split(counts), strict=True):
        saved.replace(output, part.detach)
    return joined


class _SavedTensor:
    """A tensor that the backward pass needs, or a function that recomputes it."""

    def __init__(self, tensor: Tensor) -> None:
        self.source: Tensor | Callable[[], Tensor] = tensor.detach()

    def load(self) -> Tensor:
        return self.source if isinstance(self.source, Tensor) else self.source()


class _ReplaceableSavedTensors(torch.autograd.graph.saved_tensors_hooks):
    """Collects what autograd saves while this is entered, so that some of it can be freed afterwards."""

    def __init__(self) -> None:
        all_saved: list[_SavedTensor] = []

        # Not a method: that reference cycle would keep the tensors alive until a garbage collection.
        def save(tensor: Tensor) -> _SavedTensor:
            all_saved.append(_SavedTensor(tensor))
            return all_saved[-1]

        super().__init__(save, _SavedTensor.load)
        self._saved = all_saved

    def replace(self, tensor: Tensor, recompute: Callable[[], Tensor]) -> None:
        for saved in self._saved:
            if isinstance(saved.source, Tensor) and _is_same_view(saved.source, tensor):
                saved.source = recompute


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    layouts = [(each.shape, each.stride(), each.storage_offset()) for each in (first, second)]
    return first.untyped_storage() is second.untyped_storage() and layouts[0] == layouts[1]
