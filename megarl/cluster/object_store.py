"""Puts a batch's tokens and texts into Ray's object store, so that the controller handles only references."""

from typing import Any

import torch

from megarl.batch import Batch, Ragged
from megarl.batch.fields import FIELDS, TextPerRow
from megarl.batch.prefix_tree import row_paths
from megarl.batch.remote_fields import RemoteRagged, RemoteTexts, RowRef

# The controller reads `task` and `data_source`, which are only names.
_TEXT_FIELDS = [
    name
    for name, field in FIELDS.items()
    if isinstance(field, TextPerRow) and name not in ("task", "data_source")
]


def store_batch(batch: Batch) -> Batch:
    """Returns the batch with its per-token fields and texts replaced by references into the object store.

    Each group of samples gets objects of its own, so that a rank fetches only the groups that it trains on.
    """
    per_token = {name: field for name, field in batch.fields.items() if type(field) is Ragged}
    columns: dict[str, Any] = {
        name: [row.numpy() for row in field.rows()] for name, field in per_token.items()
    }
    texts = [name for name in _TEXT_FIELDS if isinstance(batch.fields[name], list)]
    columns |= {name: batch.fields[name] for name in texts}
    # An object is fetched whole, so fields with different readers go into different objects. The ranks read
    # no text, and only routing replay reads the experts, which are the largest field by far.
    experts = per_token.keys() & {"routed_experts"}
    bundles = [names for names in (per_token.keys() - experts, experts, set(texts)) if names]

    row_refs: dict[str, list[Any]] = {name: [None] * len(batch) for name in columns}
    for group in batch.group.unique():
        rows = (batch.group == group).nonzero().flatten().tolist()
        for names in bundles:
            reference = _put({name: [columns[name][row] for row in rows] for name in names})
            for name in names:
                for index, row in enumerate(rows):
                    row_refs[name][row] = RowRef(_get, reference, name, index)
    stored: dict[str, Any] = {name: RemoteTexts(row_refs[name]) for name in texts}
    for name, field in per_token.items():
        stored[name] = RemoteRagged(
            row_refs[name], field.lengths, field.values.dtype, _summarize(batch, name)
        )
    return batch.replace(**stored)


def store_rows(rows: list[torch.Tensor]) -> list[RowRef]:
    """Puts the rows into one object, and returns a reference for each."""
    reference = _put({"rows": [row.numpy() for row in rows]})
    return [RowRef(_get, reference, "rows", row) for row in range(len(rows))]


def _summarize(batch: Batch, field: str) -> dict[str, list[Any]]:
    """Computes what the controller needs from this field at every step, so that it need not fetch it."""
    if field == "response_mask":
        return {"sum": batch.response_mask.sum().tolist()}
    if field == "token_advantages":
        return {"any": batch.token_advantages.any().tolist()}
    if field == "response_ids":
        return {"paths": row_paths(batch)}
    return {}


def _put(columns: dict[str, list[Any]]) -> Any:
    import ray

    return ray.put(columns)


def _get(references: list[Any]) -> list[Any]:
    import ray

    return ray.get(references)
