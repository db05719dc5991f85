"""A task with a long tail of response lengths, which are known in advance.

The model counts upwards from the prompt's last word until it reaches its EOS, and is sampled greedily.
"""

import json
from pathlib import Path
from typing import Any

from megarl.envs import Step

VOCAB, SHORT, LONG, SAMPLES = 512, 32, 256, 4
_EOS = VOCAB - 1


class Counting:
    """An environment whose prompts make one response in every tenth group long."""

    def __init__(self, counters: str) -> None:
        """`counters` is a folder, which gets one file for each prompt."""
        self._counters = Path(counters)
        self._reward = 0.0

    async def reset(self, prompt: Any) -> list[dict[str, str]]:
        # Each episode has its own process, so a group's episodes count themselves in a shared file.
        with (self._counters / f"{prompt.index}.count").open("ab", buffering=0) as counter:
            counter.write(b".")
            sample = (counter.tell() - 1) % SAMPLES
        self._reward = sample % 2
        length = LONG if sample == 0 and prompt.index % 10 == 0 else SHORT
        return [{"role": "user", "content": f"w{sample} w{prompt.index % _EOS} w{starting_token(length)}"}]

    async def step(self, turn: Any) -> Step:
        return Step(reward=self._reward)


def starting_token(length: int) -> int:
    """After this token, the model's response has that many tokens, with its EOS."""
    return _EOS - length


def write_recipe(folder: Path) -> Path:
    """Writes the recipe, its model and its prompts. The engine and the trainer get one thread each."""
    write_model(folder / "model")
    (folder / "prompts.jsonl").write_text("".join(f'{{"prompt": "w{n}"}}\n' for n in range(500)))
    recipe = {
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "run": {"steps": 4},
        "checkpoint": {"every": 0},
        "cluster": {"gpus_per_node": 0, "env": {"OMP_NUM_THREADS": "1"}},
        "data": {"train": str(folder / "prompts.jsonl"), "chat_template": False, "shuffle": False},
        "rollout": {
            "environment": f"{__file__}:Counting",
            "environment_args": {"counters": str(folder)},
            "prompts_per_step": 20,
            "samples_per_prompt": SAMPLES,
            "max_new_tokens": LONG + 1,
            "top_p": 0.01,
        },
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def write_model(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    shape = {
        "hidden_size": VOCAB,
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
    }
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=VOCAB, eos_token_id=_EOS, tie_word_embeddings=False, **shape
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Embeddings are one-hot and the random layers barely change them, so this head predicts token + 1.
    model.get_input_embeddings().weight.data = torch.eye(VOCAB) * VOCAB**0.5
    model.get_output_embeddings().weight.data = torch.eye(VOCAB).roll(1, 0) * 0.3
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{_EOS}").save_pretrained(folder)
