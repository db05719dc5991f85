"""Writes the tiny runs that a release must leave readable.

Run it from a checkout of the release, in that release's environment:

    python PATH/TO/write.py /tmp/megarl-release

and copy that folder here, under the release's version or commit. Each run has four steps, and keeps the
checkpoint of the second: its later metrics say what a resumed run must compute.
"""

import json
import shutil
import sys
from pathlib import Path

sys.path.insert(0, "")

from megarl.config import load_config
from megarl.controller.runs import train
from tests.support import tiny_models

SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 4}
COMMON = ["cluster.gpus_per_node=0", "run.steps=4", "checkpoint.every=2", "actor.lr=3e-3"]
REWARD = "def reward(solution_str):\n    return len(solution_str) % 3\n"


def write(out):
    out.mkdir()
    dense = tiny_models.save_model(out / "dense", "qwen2", tie_word_embeddings=True, **SHAPE)
    experts = tiny_models.save_model(out / "experts", "qwen3_moe", **SHAPE)
    prompts = [{"prompt": f"w{4 + index} w{20 + index}", "answer": index} for index in range(12)]
    for name, rows in {"rows": tiny_models.random_rows(), "prompts": prompts}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (out / "reward.py").write_text(REWARD)
    recorded = [f"rollout.from_file={out}/rows.jsonl", "model.dtype=float32"]
    runs = {
        "ppo": [f"model.path={dense}", *recorded, "algorithm.estimator=gae", "actor.tp=2", "critic.lr=3e-3"],
        "moe": [f"model.path={experts}", *recorded, "actor.dp=2", "actor.ep=2"],
        "lora": [f"model.path={dense}", *recorded, "actor.lora_rank=4"],
        "live": [
            f"model.path={dense}",
            f"data.train={out}/prompts.jsonl",
            f"data.validation={out}/prompts.jsonl",
            f"reward.function={out}/reward.py:reward",
            "rollout={prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 8}",
        ],
    }
    for name, settings in runs.items():
        train(load_config(None, [f"run.dir={out / name}", *settings, *COMMON]))
        for unwanted in ("logs", "checkpoints/step_000004"):
            shutil.rmtree(out / name / unwanted)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
