"""A rollout's tokens go into Ray's object store once, a group an object.

For every later pass the controller sends ranks only which rows to take and what it has computed for
them. A node fetches just the groups that its ranks need, and keeps them for the step's other passes.
"""

from collections.abc import Sequence
from typing import Any

import torch

from megarl.batch import Batch, Ragged
from megarl.batch.batch import FIELDS, from_arrays, to_arrays

_TOKENS = ("prompt_ids", "response_ids", "response_mask", "logprobs", "routed_experts")
_CONTROLLERS_OWN = ("components", "data_source", "prompt_text", "response_text", "error", "info")


def put_groups(groups: Sequence[Batch]) -> list[Any]:
    import ray

    return [ray.put(group) for group in groups]


def get_groups(references: list[Any]) -> Batch:
    import ray

    groups = ray.get(references)
    places = [(ref, row) for ref, group in zip(references, groups, strict=True) for row in range(len(group))]
    return Batch.cat(groups).replace(stored=places)


def ensure_stored(batch: Batch) -> Batch:
    if "stored" in batch:
        return batch
    order = batch.group.argsort(stable=True)
    groups = order.split(batch.group.unique(return_counts=True)[1].tolist())
    references = put_groups([batch.select(rows) for rows in groups])
    places = [(ref, row) for ref, rows in zip(references, groups, strict=True) for row in range(len(rows))]
    return batch.replace(stored=[places[place] for place in order.argsort().tolist()])


def describe_rows(batch: Batch, rows: torch.Tensor) -> dict[str, Any]:
    """What a rank needs, besides the store, to rebuild these rows."""
    names = batch.fields.keys() - {*_TOKENS, *_CONTROLLERS_OWN}
    return to_arrays({name: FIELDS[name].select(batch.fields[name], rows) for name in names})


def fetch_rows(descriptions: list[dict[str, Any]]) -> list[Batch]:
    import ray

    references = list({ref for description in descriptions for ref, _ in description["stored"]})
    tokens = {
        ref: {name: group.fields[name].rows() for name in _TOKENS if name in group}
        for ref, group in zip(references, ray.get(references), strict=True)
    }
    batches = []
    for fields in map(from_arrays, descriptions):
        places = fields.pop("stored")
        for name in tokens[places[0][0]] if places else _TOKENS:
            dtype = FIELDS[name].dtype
            assert dtype is not None
            fields[name] = Ragged.from_rows([tokens[ref][name][row] for ref, row in places], dtype)
        batches.append(Batch(**fields))
    return batches
