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
        (number, "sums [v2]" if source == "." else "sums [v2]/train") for number in (1, 2, 3, 4)
    ]
    assert prompts[3].origin.endswith("train-10.jsonl, line 1")


@pytest.mark.parametrize("other", ["test-1.jsonl", "train-4.csv", "more/train-4.jsonl"])
def test_a_folder_that_holds_anything_else_is_refused(folder, other):
    write(folder / other, 5)
    with pytest.raises(InputError, match=r"more than the shards of one data set .* such as"):
        read(folder)


def test_a_test_split_is_noticed_whatever_digits_its_name_begins_with(tmp_path):
    write(tmp_path / "gsm8k_train.jsonl", 1)
    write(tmp_path / "gsm8k_test.jsonl", 2)
    with pytest.raises(InputError, match="more than the shards of one data set"):
        read(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["train-00000-of-00002-a09b74b3ef9c3b56", "train-00001-of-00002-9e1c0d7f55aa0b12"],
        [
            "part-0-1b4e28ba-2fa1-11d2-883f-b9a761bde3fb-c000",
            "part-1-f47ac10b-58cc-4372-a567-0e02b2c3d479-c000",
        ],
    ],
)
def test_shards_may_have_hashes_in_their_names(tmp_path, names):
    for number, name in enumerate(names):
        write(tmp_path / f"{name}.jsonl", number)
    assert [prompt.ground_truth for prompt in read(tmp_path)] == [0, 1]


def test_benchmarks_that_globs_pick_out_of_one_folder_stay_apart(tmp_path):
    for number, name in enumerate(["aime24", "math-00000-of-00002", "math-00001-of-00002"]):
        write(tmp_path / "bench" / f"{name}.jsonl", number)
    for source in ("{0}/*.jsonl", "['{0}/aime*', '{0}/math*']"):
        prompts = read(source.format(tmp_path / "bench"))
        assert [prompt.data_source for prompt in prompts] == ["bench/aime24", "bench/math", "bench/math"]


def test_a_folder_that_lacks_a_shard_is_refused(tmp_path):
    for number in (0, 2):
        write(tmp_path / f"train-0000{number}-of-00003.jsonl", number)
    with pytest.raises(InputError, match="2 files of a series of 3"):
        read(tmp_path)
    assert len(read(tmp_path / "train-*")) == 2


def test_errors_name_the_shard(folder):
    write(folder / "train-2.jsonl", 3, column="text")
    with pytest.raises(InputError, match=r"train-2\.jsonl: has its prompts and answers in other columns"):
        read(folder)
    (folder / "train-2.jsonl").write_text("{broken\n")
    with pytest.raises(InputError, match=r"train-2\.jsonl, line 1"):
        read(folder)
    with pytest.raises(InputError, match="no such file"):
        read(folder.parent / "nothing-*.jsonl")
