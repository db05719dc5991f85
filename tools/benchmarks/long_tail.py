"""A task on which the responses' lengths are known: a model that counts up to its EOS, sampled greedily."""

import json
import random
from pathlib import Path
from typing import Any

from megarl.envs import Step

VOCAB, SHORT, LONG, SAMPLES = 512, 32, 256, 4
_EOS = VOCAB - 1


class Counting:
    """The prompt's last word sets the length: one response in every tenth group is long."""

    def __init__(self, counters: str, flat_share: float = 0.0) -> None:
        """`counters` is a folder. `flat_share` of the groups have equal rewards."""
        self._counters = Path(counters)
        self._flat_share, self._reward = flat_share, 0.0

    async def reset(self, prompt: Any) -> list[dict[str, str]]:
        # Episodes share no variables, so those of a group number themselves by appending to a file.
        with (self._counters / f"{prompt.index}.count").open("ab", buffering=0) as counter:
            counter.write(b".")
            sample = (counter.tell() - 1) % SAMPLES
        if random.Random(prompt.index).random() >= self._flat_share:
            self._reward = sample % 2
        length = LONG if sample == 0 and prompt.index % 10 == 0 else SHORT
        return [{"role": "user", "content": f"w{sample} w{prompt.index % _EOS} w{_EOS - length}"}]

    async def step(self, turn: Any) -> Step:
        return Step(reward=self._reward)


def write_recipe(folder: Path) -> Path:
    """With its model and prompts. Engine and trainer get a core each."""
    _write_model(folder / "model")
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


def _write_model(folder: Path) -> None:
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
    # The random layers barely move a token's own dimension, from which the head favours the next token.
    model.get_input_embeddings().weight.data = torch.eye(VOCAB) * VOCAB**0.5
    model.get_output_embeddings().weight.data = torch.eye(VOCAB).roll(1, 0) * 0.3
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCAB)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"w{_EOS}").save_pretrained(folder)
