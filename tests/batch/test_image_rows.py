"""Rows with images: in rollout files, in prefix trees and in micro-batches."""

import json
import random
import shutil

import pyarrow.parquet as pq
import pytest
import torch

from megarl.batch import Batch
from megarl.batch.packing import pack
from megarl.batch.partition import partition
from megarl.batch.prefix_tree import row_paths
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.errors import InputError
from megarl.models.vision.vision import ImageLayout
from megarl.training.image_tokens import POSITIONS, ImageTokens

PAD = 9
LAYOUT = ImageLayout(6, (2, 3))


def batch_of(rows, *, with_spans=True):
    """A row's items are ids, or names of images. Its prompt is one more token, and its end another."""
    fields = {"response_ids": [], "response_mask": [], "images": [], "image_spans": []}
    for row in rows:
        ids, mask, spans = [], [], []
        for item in [*row, 2]:
            is_image = isinstance(item, str)
            spans += [(1 + len(ids), 1 + len(ids) + LAYOUT.tokens)] * (is_image and with_spans)
            ids += [PAD] * LAYOUT.tokens if is_image else [item]
            mask += [False] * LAYOUT.tokens if is_image else [True]
        for name, value in zip(
            fields, (ids, mask, [i for i in row if isinstance(i, str)], spans), strict=True
        ):
            fields[name].append(value)
    return Batch(group=[0] * len(rows), prompt_ids=[[1]] * len(rows), reward=[0] * len(rows), **fields)


def labels_of(batch):
    return ImageTokens.of(batch, PAD, {path: LAYOUT for paths in batch.images for path in paths}).labels


@pytest.mark.parametrize("seed", range(20))
def test_rows_share_a_token_only_if_all_images_before_it_are_equal(seed):
    rng = random.Random(seed)
    rows = [rng.choices([3, PAD, "a", "b"], k=rng.randint(0, 4)) for _ in range(8)]
    prefixes = set()
    for row in rows:
        tokens = [1]
        for item in row:
            tokens += [(item, n) for n in range(LAYOUT.tokens)] if isinstance(item, str) else [item]
        prefixes |= {tuple(tokens[: n + 1]) for n in range(len(tokens))}
    for with_spans in (True, False):
        batch = batch_of(rows, with_spans=with_spans)
        assert len(pack(batch, share_prompts=True, labels=labels_of(batch)).tokens) == len(prefixes)
    planned = sum(length for _, length in set().union(*row_paths(batch_of(rows))))
    assert planned == len(prefixes) + len(set(map(tuple, rows)))  # a row's last token is not fed


@pytest.mark.parametrize("with_spans", [True, False])
def test_a_micro_batch_is_planned_with_each_distinct_image(with_spans):
    same, different = (batch_of([["a"], [other]], with_spans=with_spans) for other in "ab")
    assert len(partition(same, [0, 1], ranks=1, budget=10, share_prompts=True)[0]) == 1
    assert len(partition(different, [0, 1], ranks=1, budget=10, share_prompts=True)[0]) == 2


def test_positions_go_on_after_an_images_longer_side():
    [labels] = labels_of(batch_of([["a", PAD]]))
    expected = [[0, 1, 1, 1, 1, 1, 1, 4, 5], [0, 1, 1, 1, 2, 2, 2, 4, 5], [0, 1, 2, 3, 1, 2, 3, 4, 5]]
    assert torch.equal(labels[:, POSITIONS].T, torch.tensor(expected))


@pytest.mark.parametrize("with_spans", [True, False])
@pytest.mark.parametrize("tokens", [4, 8])
def test_placeholders_that_do_not_fit_their_image_are_refused(with_spans, tokens):
    with pytest.raises(InputError, match=f"makes {tokens} tokens of a, but its row has 6 placeholders"):
        ImageTokens.of(batch_of([["a", PAD, PAD]], with_spans=with_spans), PAD, {"a": ImageLayout(tokens)})


def test_a_moved_run_folder_still_names_its_own_images(tmp_path):
    def batch_in(run):
        return batch_of([[f"{run}/images/a.png", 3, f"{run}/images/b.png"], [3]])

    file = tmp_path / "run" / "rollouts" / "step_000001.parquet"
    write_rollouts(file, batch_in(tmp_path / "run"), 1)
    assert pq.read_table(file)["images"].to_pylist() == [["../images/a.png", "../images/b.png"], []]
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    [step], expected = read_rollouts(moved), batch_in(moved)
    assert (step.batch.images, step.batch.image_spans) == (expected.images, expected.image_spans)

    write_rollouts(tmp_path / "text.parquet", batch_of([[3]]), 1)
    assert not {"images", "image_spans"} & set(pq.read_schema(tmp_path / "text.parquet").names)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"images": "a.png"}, "images must be a list of paths"),
        ({"images": [{"bytes": ""}]}, "images must be a list of paths"),
        ({"images": ["a"], "image_spans": [0, 2]}, "each of image_spans must be a list"),
        ({"images": ["a"], "image_spans": [[0, 1, 2]]}, r"\[start, stop\] pairs"),
        ({"image_spans": [[0, 2]]}, "1 entries for 0 images"),
        ({"images": ["a"], "image_spans": [[1, 5]]}, "within the row's 4 tokens"),
        ({"images": ["a", "b"], "image_spans": [[0, 2], [1, 3]]}, "follow one another"),
    ],
)
def test_bad_image_columns_are_refused_by_line(tmp_path, columns, message):
    row = {"group": 0, "prompt_ids": [1, PAD, PAD], "response_ids": [2], "reward": 0} | columns
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=rf"rows\.jsonl:1: .*{message}"):
        list(read_rollouts(tmp_path / "rows.jsonl"))
