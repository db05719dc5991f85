import math
import pickle

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch, Ragged
from megarl.batch.fields import FIELDS, NumberPerRow
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.config import Config


def make(rows, **fields):
    required = {
        "group": [0] * rows,
        "prompt_ids": [[1]] * rows,
        "response_ids": [[i] * (i + 1) for i in range(rows)],
        "reward": list(range(rows)),
    }
    return Batch(**required | fields)


def assert_flat(batch, rows):
    dense = {name: value for name, value in batch.fields.items() if isinstance(FIELDS[name], NumberPerRow)}
    assert {value.shape for value in [*dense.values(), *batch.components.values()]} == {(rows,)}
    assert all(value.dtype == FIELDS[name].dtype for name, value in dense.items())


@pytest.mark.parametrize("rows", [1, 3])
def test_per_row_fields_keep_one_dimension_and_their_dtype(rows, tmp_path):
    column = torch.ones(rows, 1)
    batch = make(rows, mask_sample=column, truncated=column, components={"accuracy": column})
    batch = add_advantages(apply_mask(batch, Config()), Config())
    assert_flat(batch, rows)
    assert_flat(batch.select([0]), 1)
    assert_flat(batch.select([]), 0)
    assert_flat(batch.select(batch.truncated), rows)
    assert_flat(Batch.cat([batch, batch.select([0])]), rows + 1)
    assert_flat(pickle.loads(pickle.dumps(batch)), rows)
    write_rollouts(tmp_path / "r.parquet", batch, 1)
    assert_flat(next(read_rollouts(tmp_path / "r.parquet")).batch, rows)


def test_select_keeps_rows_together():
    batch = make(3, data_source=["a", "b", "c"], components={"x": [5, 6, 7]}).select([2, 0])
    assert batch.response_ids.tolist() == [[2, 2, 2], [0]]
    assert (batch.reward.tolist(), batch.data_source) == ([2, 0], ["c", "a"])
    assert batch.components["x"].tolist() == [7, 5]


def test_cat_aligns_components():
    batch = Batch.cat([make(1, components={"a": [1]}), make(1), make(1, components={"b": [2]})])
    assert batch.components["a"].tolist() == pytest.approx([1, math.nan, math.nan], nan_ok=True)
    assert batch.components["b"].tolist() == pytest.approx([math.nan, math.nan, 2], nan_ok=True)


def test_integer_token_mask_becomes_bool():
    mask = Ragged.from_rows([[1], [0, 1]], torch.int64)
    assert make(2, response_mask=mask).response_mask.values.dtype == torch.bool


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"truncate": [0, 0]}, "did you mean truncated"),
        ({"truncated": [0, 0, 0]}, "shape"),
        ({"truncated": [[0, 0], [0, 0]]}, "shape"),
        ({"logprobs": [[0.0, 0.0], [0.0]]}, "each response token"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        make(2, **fields)
