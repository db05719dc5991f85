"""Times TRL's `GRPOTrainer` on the task of a megarl recipe."""

import contextlib
import itertools
import sys
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from megarl.config import load_config
from megarl.data import PromptCursor, load_prompts
from megarl.rewards.math.arithmetic import ends_with_answer


def step_seconds(recipe: str, dtype: torch.dtype) -> list[float]:
    """Returns the time of each step after the first, without activation checkpointing or a reference."""
    config = load_config(recipe)
    rollout = config.rollout
    cursor = PromptCursor(load_prompts(config.data.train, config.data), config.run.seed, config.data.shuffle)
    rows = [
        {"prompt": p.messages, "answer": p.answer}
        for p in cursor.take(rollout.prompts_per_step * config.run.steps)
    ]
    eos = transformers.AutoTokenizer.from_pretrained(config.model.path).eos_token_id
    ends = []

    def reward(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        samples = zip(completions, completion_ids, answer, strict=True)
        return [
            float(ends_with_answer(text[0]["content"], truth) and ids[-1] == eos)
            for text, ids, truth in samples
        ]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        settings = trl.GRPOConfig(
            folder,
            model_init_kwargs={"dtype": dtype},
            bf16=False,
            use_cpu=True,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=config.actor.lr,
            lr_scheduler_type="constant",
            max_steps=config.run.steps,
            per_device_train_batch_size=rollout.prompts_per_step * rollout.samples_per_prompt,
            num_generations=rollout.samples_per_prompt,
            max_completion_length=rollout.max_new_tokens,
            mask_truncated_completions=config.mask.overlong_filtering,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_list(rows)
        trl.GRPOTrainer(config.model.path, reward, settings, data, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(ends)]
