"""Folders and globs as sources of prompts."""

import json

import pytest

from megarl.config import load_config
from megarl.data import load_prompts
from megarl.errors import InputError


def write(path, *numbers, column="question"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({column: f"q{n}", "answer": n}) + "\n" for n in numbers))


def read(source):
    config = load_config(None, [f"data.train={source}"])
    return load_prompts(config.data.train, config.data)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "sums [v2]"
    for number, rows in {10: [4], 1: [1, 2], 2: [3], 3: []}.items():
        write(folder / f"train-{number}.jsonl", *rows)
    for name in ("README.md", "_SUCCESS", "._train-1.jsonl"):
        (folder / name).write_text("not data")
    return folder


@pytest.mark.parametrize("source", [".", "train-*.jsonl", "*.jsonl", "**/*.jsonl"])
def test_shards_are_one_source_in_the_order_of_their_numbers(folder, source, monkeypatch):
    monkeypatch.chdir(folder)
    config = load_config(None, [f"data.train={source}"])
    monkeypatch.chdir("/")  # as when a stored config is resumed from elsewhere
    prompts = load_prompts(config.data.train, config.data)
    assert [(prompt.ground_truth, prompt.data_source) for prompt in prompts] == [
        (number, "sums [v2]") for number in (1, 2, 3, 4)
    ]
    assert prompts[3].origin.endswith("train-10.jsonl, line 1")


@pytest.mark.parametrize("other", ["test-1.jsonl", "train-4.csv", "more/train-4.jsonl"])
def test_a_folder_that_holds_anything_else_is_refused(folder, other):
    write(folder / other, 5)
    with pytest.raises(InputError, match=r"more than the shards of one data set .* such as"):
        read(folder)


def test_errors_name_the_shard(folder):
    write(folder / "train-2.jsonl", 3, column="text")
    with pytest.raises(InputError, match=r"train-2\.jsonl: has its prompts and answers in other columns"):
        read(folder)
    (folder / "train-2.jsonl").write_text("{broken\n")
    with pytest.raises(InputError, match=r"train-2\.jsonl, line 1"):
        read(folder)
    with pytest.raises(InputError, match="no such file"):
        read(folder.parent / "nothing-*.jsonl")
