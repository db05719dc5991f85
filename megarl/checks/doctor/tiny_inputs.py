"""A random model, rollouts and a reward function for the checks, in the smallest shapes that GPUs take.

Imports are inside the functions, because the reward function's process imports this file too.
"""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megarl.batch import Batch

VOCAB = 512
DENSE = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "initializer_range": 0.05,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Every token goes to every expert, so that rounding cannot change the choice.
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
}


def save_model(folder: Path, shape: dict[str, Any]) -> Path:
    """Saves a random model with its tokenizer."""
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(**shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def tokenizer() -> Any:
    """Returns a tokenizer whose words are the numbers from 0 to VOCAB - 1."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2")


def rollouts(prompt: int = 70, response: int = 33) -> "Batch":
    """Returns two groups of four random samples, ready for an update."""
    import torch

    from megarl.algorithms import add_advantages, apply_mask, loss_weights
    from megarl.batch import Batch
    from megarl.config import load_config

    random = torch.Generator().manual_seed(0)
    config = load_config(None, [])
    batch = Batch(
        group=torch.arange(8) // 4,
        prompt_ids=torch.randint(VOCAB, (2, prompt), generator=random).repeat_interleave(4, 0),
        response_ids=torch.randint(VOCAB, (8, response), generator=random),
        reward=torch.rand(8, generator=random),
    )
    batch = add_advantages(apply_mask(batch, config), config)
    return batch.replace(loss_weight=loss_weights(batch, config))


def reward(data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any]) -> float:
    """Hashes the response, so that rewards differ within a group and every step has a gradient."""
    return zlib.crc32(solution_str.encode()) / 2**32
