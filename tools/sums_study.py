"""Runs the study of docs/study.md in runs/sums: the warm-up, the sweep and the figures.

    python tools/sums_study.py

Stop it at any time. The same command goes on from there.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from megarl.config import load_config

WARM_UP, SWEEP = "experiments/sums-warm-up", "experiments/sums"
SIGNS = ("<unk>", "</s>", "+", "=", "?", "so")
FIGURE = (
    "accuracy by subset of prompts",
    "difference in accuracy",
    "accuracy by cap",
    "rollout/response_length",
    "rollout/truncated_fraction",
    "tokens without gradient*",
)


def save_random_model(folder: Path, dimensions: dict[str, Any]) -> None:
    """Each sign and each number is one token."""
    import tokenizers
    import torch
    import transformers

    words = [*SIGNS, *map(str, range(dimensions["vocab_size"] - len(SIGNS)))]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, unk_token="<unk>", eos_token="</s>"
    )
    config = transformers.AutoConfig.for_model(
        **dimensions, bos_token_id=None, eos_token_id=tokenizer.eos_token_id
    )
    torch.manual_seed(0)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch, "model")
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        partial.rename(folder)


def megarl(*arguments: object) -> None:
    words = ["megarl", *map(str, arguments)]
    print(f"\n$ {shlex.join(words)}", flush=True)
    if status := subprocess.call([sys.executable, "-m", *words]):
        sys.exit(status)


def main() -> None:
    warm_up, sweep = load_config(WARM_UP), load_config(SWEEP)
    random, warm, arms = (Path(str(path)) for path in (warm_up.model.path, sweep.model.path, sweep.run.dir))
    if not random.exists():
        save_random_model(random, warm_up.model.dimensions[str(random)])
    if not warm.exists():
        megarl("train", WARM_UP)
        megarl("export", warm_up.run.dir, warm)
    if not (before := arms.parent / "before.parquet").exists():
        megarl("eval", SWEEP, "--out", before)
    megarl("sweep", SWEEP)
    report = ("report", arms, "--baseline", "no-filtering")
    for name in ("report.html", "report.csv"):
        megarl(*report, "--out", arms.parent / name)
    megarl(*report, *(f"--chart={chart}" for chart in FIGURE), "--out", arms.parent / "sums.png")


if __name__ == "__main__":
    main()
