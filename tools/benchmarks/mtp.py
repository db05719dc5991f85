"""Measures the accepted length of speculative rollouts, with and without training the MTP layer.

python -m tools.benchmarks.mtp [MTP_COEF ...]

A tiny GLM-4.5 is rewarded for counting, which it begins by doing about half of the time. Its MTP layer
begins random, as a draft is that no longer fits its policy.
"""

import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from megarl.config import load_config
from megarl.controller.runs import train
from megarl.models.hf_config import read_architecture

STEPS = 15
_WINDOW = 3  # the steps at either end over which the figures are means
_NUMBERS = 30
_TOKENS = 16  # of a response
_CONFIG: dict[str, Any] = {
    "model_type": "glm4_moe",
    "architectures": ["Glm4MoeForCausalLM"],
    "vocab_size": _NUMBERS + 2,
    "eos_token_id": _NUMBERS,
    "max_position_embeddings": 128,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
}


def counting_reward(solution_str: str, **_: Any) -> float:
    numbers = [int(word) for word in solution_str.split() if word.isdigit()]
    return sum(second == first + 1 for first, second in itertools.pairwise(numbers)) / (_TOKENS - 1)


def save_model(folder: Path) -> None:
    import tokenizers
    import transformers

    words = [*map(str, range(_NUMBERS)), "</s>", "<unk>"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    transformers.AutoConfig.for_model(**_CONFIG).save_pretrained(folder)

    torch.manual_seed(0)
    weights = {
        name: torch.ones(shape) if "norm" in name else 0.02 * torch.randn(shape)
        for name, shape in read_architecture(folder).with_mtp.shapes.items()
    }
    embedding = weights["model.embed_tokens.weight"] = 0.12 * torch.randn(len(words), _CONFIG["hidden_size"])
    weights["lm_head.weight"] = embedding.roll(1, dims=0)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def measure(folder: Path, mtp_coef: float) -> None:
    run = folder / f"run-{mtp_coef}"
    settings = [
        f"model={{path: {folder / 'model'}, dtype: float32}}",
        "cluster.gpus_per_node=0",
        f"run={{dir: {run}, steps: {STEPS}, loggers: []}}",
        f"data={{train: {folder / 'prompts.jsonl'}, chat_template: false}}",
        f"reward.function={__file__}:counting_reward",
        f"rollout={{prompts_per_step: 4, max_new_tokens: {_TOKENS}, speculation: mtp}}",
        "rollout.sglang.speculative_num_steps=3",
        f"actor={{lr: 3e-3, mtp_coef: {mtp_coef}, stream_update: false}}",
    ]
    train(load_config(None, settings))
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    print(f"actor.mtp_coef={mtp_coef}, from the first {_WINDOW} steps to the last {_WINDOW}:")
    for name in ("rollout/accept_length", "actor/mtp_loss", "reward/mean", "rollout/logprob_gap"):
        if values := [step[name] for step in steps if name in step]:
            first, last = statistics.mean(values[:_WINDOW]), statistics.mean(values[-_WINDOW:])
            print(f"  {name}: {first:.3g} to {last:.3g}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_model(folder / "model")
        prompts = [{"prompt": f"{start} {start + 1}"} for start in range(12)]
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
        for mtp_coef in map(float, sys.argv[1:] or ("0.1", "0")):
            measure(folder, mtp_coef)


if __name__ == "__main__":
    main()
