"""What a run, and `megarl plan`, say of a config's data."""

import pytest

from megarl.config import load_config
from megarl.controller.sources.live import LiveSource
from megarl.errors import InputError


@pytest.fixture
def numbers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "q", "answer": 6}\n{"prompt": "r", "answer": 7}\n')
    return tmp_path / "a.jsonl"


def test_the_check_counts_prompts_and_steps():
    assert LiveSource.describe_data(load_config("cpu/demo", ["run.epochs=2"]))[1] == [
        "data.train: 61 prompts",
        "run.epochs=2: the run ends at step 31",
        "data.validation: 20 prompts",
    ]


def test_absent_data_are_mentioned_and_bad_data_refused(numbers, tmp_path, monkeypatch):
    monkeypatch.setattr("megarl.data.formats.opening._read_hub", lambda *_: pytest.fail("it would download"))
    sources = f"data.train=[{tmp_path}/later.jsonl, 'hf:some/set:train', {numbers}]"
    config = load_config("cpu/demo", [sources, "run.epochs=1", "data.validation=null"])
    missing, hub, counted = LiveSource.describe_data(config)[1]
    assert "later.jsonl: no such file" in missing and "not checked" in hub
    assert counted == "data.train: 2 prompts in the other sources"
    numbers.write_text('{"prompt": "q"}')
    with pytest.raises(InputError, match=r"a\.jsonl, line 1: no answer"):
        LiveSource.describe_data(config)
