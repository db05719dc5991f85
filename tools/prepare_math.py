"""Writes the prompts of the cluster recipes: `python tools/prepare_math.py [--out data/math]`.

They train on DAPO-Math-17k and validate on AIME 2024, both as ByteDance Seed and Tsinghua AIR published
them with DAPO. Those files repeat every problem many times, inside DAPO's own instructions. This keeps each
problem once, without them. It drops problems with conflicting answers, and from the training set those that
are also in the validation set.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

SOURCES = {
    "train": ("BytedTsinghua-SIA/DAPO-Math-17k", "data/dapo-math-17k.parquet"),
    "validation": ("BytedTsinghua-SIA/AIME-2024", "data/aime-2024.parquet"),
}
_INSTRUCTIONS = re.compile(
    r"\ASolve the following math problem step by step\..*\n\n|\n\nRemember to put your.*\Z"
)


def read_problems(path: str) -> dict[str, set[str]]:
    """Maps each problem to the set of answers that the file gives for it."""
    problems = defaultdict(set)
    for chunk in pq.ParquetFile(path).iter_batches(columns=["prompt", "reward_model"]):
        for row in chunk.to_pylist():
            problem = _INSTRUCTIONS.sub("", row["prompt"][-1]["content"]).strip()
            problems[problem].add(str(row["reward_model"]["ground_truth"]))
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("data/math"))
    for split in SOURCES:
        parser.add_argument(f"--{split}", help="a copy of the Parquet file, instead of the download")
    args = parser.parse_args()
    splits = {
        split: read_problems(getattr(args, split) or hf_hub_download(*source, repo_type="dataset"))
        for split, source in SOURCES.items()
    }
    args.out.mkdir(parents=True, exist_ok=True)
    for split, problems in splits.items():
        held_out = splits["validation"] if split == "train" else {}
        name = SOURCES[split][0].partition("/")[2]
        path = args.out / f"{split}.jsonl"
        rows = [
            {"prompt": problem, "answer": min(answers), "data_source": name}
            for problem, answers in problems.items()
            if len(answers) == 1 and problem not in held_out
        ]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{path}: {len(rows):,} problems; {len(problems) - len(rows):,} left out")


if __name__ == "__main__":
    main()
