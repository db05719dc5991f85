"""Ray's object store, where tokens and texts lie while the controller passes references to them around."""

from typing import Any

import torch

from megarl.batch import Batch, Ragged
from megarl.batch.prefix_tree import row_paths
from megarl.batch.remote_fields import RemoteRagged, RemoteTexts, RowRef

_TEXTS = ("prompt_text", "response_text", "error", "info", "ground_truth", "extra_info")


def store_batch(batch: Batch) -> Batch:
    """The same batch, with every list and text that it held now in the store, group by group."""
    lists = {name: field for name, field in batch.fields.items() if type(field) is Ragged}
    columns: dict[str, Any] = {name: [row.numpy() for row in field.rows()] for name, field in lists.items()}
    texts = [name for name in _TEXTS if isinstance(batch.fields[name], list)]
    columns |= {name: batch.fields[name] for name in texts}
    # An object is fetched whole. Ranks read no text, and little else reads the experts, the largest by far.
    experts = lists.keys() & {"routed_experts"}
    bundles = [names for names in (lists.keys() - experts, experts, set(texts)) if names]

    places: dict[str, list[Any]] = {name: [None] * len(batch) for name in columns}
    for group in batch.group.unique():
        rows = (batch.group == group).nonzero().flatten().tolist()
        for names in bundles:
            reference = _put({name: [columns[name][row] for row in rows] for name in names})
            for name in names:
                for index, row in enumerate(rows):
                    places[name][row] = RowRef(_get, reference, name, index)
    stored: dict[str, Any] = {name: RemoteTexts(places[name]) for name in texts}
    for name, field in lists.items():
        stored[name] = RemoteRagged(places[name], field.lengths, field.values.dtype, _summarize(batch, name))
    return batch.replace(**stored)


def store_rows(rows: list[torch.Tensor]) -> list[RowRef]:
    """Puts them into one object."""
    reference = _put({"rows": [row.numpy() for row in rows]})
    return [RowRef(_get, reference, "rows", row) for row in range(len(rows))]


def _summarize(batch: Batch, field: str) -> dict[str, list[Any]]:
    """What the controller asks of this field's rows at every step, worked out while they are at hand."""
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
