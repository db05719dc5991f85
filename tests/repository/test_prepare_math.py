import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.config import load_config
from megarl.data import load_prompts

TOOL = Path(__file__).parents[2] / "tools" / "prepare_math.py"
WRAPPED = (
    "Solve the following math problem step by step. The last line should be the answer.\n\n"
    '{}\n\nRemember to put your answer on its own line after "Answer:".'
)


def test_duplicates_conflicting_answers_validation_leaks_and_instructions_are_removed(tmp_path, monkeypatch):
    splits = {
        "train": [("Two\n\nparagraphs", "1")] * 3 + [("Unsure", "1"), ("Unsure", "2"), ("Held out", "7")],
        "validation": [("Held out", "7")] * 2,
    }
    for split, pairs in splits.items():
        rows = [
            {
                "prompt": [{"role": "user", "content": WRAPPED.format(text)}],
                "reward_model": {"ground_truth": a},
            }
            for text, a in pairs
        ]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{split}.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["", "--train=train.parquet", "--validation=validation.parquet"])
    runpy.run_path(str(TOOL), run_name="__main__")

    data = load_config("cluster/qwen3-8b-grpo", ["data.prompt_suffix=''"]).data
    read = [
        [(p.messages[-1]["content"], p.answer) for p in load_prompts(f, data)]
        for f in (data.train, data.validation)
    ]
    assert read == [[("Two\n\nparagraphs", "1")], [("Held out", "7")]]
