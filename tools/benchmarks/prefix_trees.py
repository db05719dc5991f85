"""Times an update on branching episodes, with prefix trees and with only a group's common prefix shared.

python -m tools.benchmarks.prefix_trees
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

from megarl.algorithms import add_advantages, apply_mask, loss_weights
from megarl.batch import Batch
from megarl.batch.partition import partition
from megarl.config import Config
from megarl.training.mcore.trainer import Trainer
from tools.benchmarks import updates

PROMPT = 64  # tokens
HISTORY = 1024  # tokens that an episode's rows share, including the prompt
BRANCH = 64  # tokens
BRANCHES = 8  # rows of an episode
EPISODES = 4
BUDGET = 4352  # a multiple of a row, so that no micro-batch of the baseline is half empty
# A fifth of SmolLM2-135M's layers and of its vocabulary: its proportions, in a fifth of the time.
MODEL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 6,
    "vocab_size": 9830,
    "tie_word_embeddings": True,
}


def branching_episodes() -> Batch:
    """Returns one group. Each episode samples a history in its first row, which its other rows continue."""
    random = torch.Generator().manual_seed(0)

    def tokens(count: int) -> torch.Tensor:
        return torch.randint(MODEL["vocab_size"], (count,), generator=random)

    prompt = tokens(PROMPT)
    prompts, responses = [], []
    for _ in range(EPISODES):
        sampled = tokens(HISTORY - PROMPT)
        prompts += [prompt] + [torch.cat([prompt, sampled])] * (BRANCHES - 1)
        responses += [torch.cat([sampled, tokens(BRANCH)])] + [tokens(BRANCH) for _ in range(BRANCHES - 1)]
    episode = torch.arange(len(prompts)) // BRANCHES
    batch = Batch(
        group=[0] * len(prompts), episode=episode, prompt_ids=prompts, response_ids=responses, reward=episode
    )
    batch = add_advantages(apply_mask(batch, Config()), Config())
    return batch.replace(loss_weight=loss_weights(batch, Config()))


def _share_only_the_prompt(rows: Sequence[Any]) -> Iterator[tuple[int, int]]:
    return ((row, PROMPT if row else 0) for row in range(len(rows)))


def _timed(trainer: Trainer, microbatches: list[Batch], repeats: int) -> tuple[float, int, torch.Tensor]:
    """Returns an update's seconds, the number of tokens that it computed, and its gradient."""
    seconds, result = updates.best_time(lambda: trainer.update(microbatches, lr=0.0), repeats)
    gradient = torch.cat([weight.main_grad.flatten() for weight in trainer.chunks[0].parameters()])
    return seconds, result.tokens, gradient.double()


def report(repeats: int = 2) -> None:
    batch = branching_episodes()
    rows = torch.arange(len(batch))
    trees = partition(batch, rows.tolist(), ranks=1, budget=BUDGET, share_prompts=True)[0]
    flat = rows.split((BUDGET - PROMPT) // (HISTORY - PROMPT + BRANCH))
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL)).save_pretrained(folder)
        with updates.one_rank(Path(folder), "model.dtype=float32", "actor.max_grad_norm=0") as trainer:
            trainer.update([batch.select([0])], lr=0.0)  # allocates the optimizer's state
            after, tokens, gradient = _timed(trainer, [batch.select(part) for part in trees], repeats)
            with mock.patch("megarl.batch.packing.depth_first", _share_only_the_prompt):
                before, flat_tokens, expected = _timed(
                    trainer, [batch.select(part) for part in flat], repeats
                )
    print(
        f"prefix trees, {EPISODES} histories of {HISTORY} tokens with {BRANCHES} branches of {BRANCH}: "
        f"{before:.2f} s for {flat_tokens} tokens, {after:.2f} s for {tokens}: "
        f"{before / after:.2f}x (target 3x); "
        f"the gradients differ by {(gradient - expected).norm() / expected.norm():.1e} of their norm",
        flush=True,
    )


if __name__ == "__main__":
    report()
