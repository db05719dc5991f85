"""A task of the size of users' work: a prompt of 512 tokens, and 8 samples of up to 256."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

PROMPT_TOKENS, RESPONSE_TOKENS = 512, 256
_WARM_UP = [{"role": "user", "content": "Say hello."}]  # the first step, which is not timed
# Pages of Python's reference manual, which comes with Python. Each makes one step.
_TOPICS = ("assignment", "calls")
_REQUEST = "Summarize this text in one paragraph."


def variety(solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> float:
    """The share of distinct words. It differs within each group, so every finished response is trained."""
    words = solution_str.split()
    return 0.0 if extra_info["truncated"] else len(set(words)) / (1 + len(words))


def write_recipe(folder: Path, base: str) -> Path:
    """Writes the prompts, and a recipe that takes its other settings from the recipe `base`."""
    import transformers

    from megarl.config import load_config

    tokenizer = transformers.AutoTokenizer.from_pretrained(load_config(base).model.path)
    prompts = [_WARM_UP, *(_prompt(tokenizer, topics[name]) for name in _TOPICS)]
    rows = [{"prompt": prompt, "answer": ""} for prompt in prompts]
    (folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    recipe = {
        "extends": base,
        "run": {"steps": len(prompts)},
        "data": {"train": str(folder / "prompts.jsonl"), "shuffle": False},
        "reward": {"function": f"{__file__}:variety"},
        "rollout": {"prompts_per_step": 1, "max_new_tokens": RESPONSE_TOKENS},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def _prompt(tokenizer: Any, text: str) -> list[dict[str, str]]:
    """Asks for a summary of as many of the text's first words as the prompt's tokens allow."""
    words = text.split()[:PROMPT_TOKENS]
    while True:
        messages = [{"role": "user", "content": f"{' '.join(words)}\n\n{_REQUEST}"}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if len(tokens) <= PROMPT_TOKENS:
            return messages
        words.pop()
