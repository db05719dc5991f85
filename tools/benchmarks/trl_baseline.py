"""Times TRL's `GRPOTrainer` on the task of a megarl recipe."""

import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers
import trl

from megarl.config import Config
from megarl.data import PromptCursor, load_prompts

# From a response's text, the stored answer and megarl's `extra_info`.
type Reward = Callable[[str, Any, dict[str, Any]], float]

_MICROBATCH_TOKENS = 1024  # of responses at their cap; a whole batch of long ones would not fit in memory


def trial_seconds(config: Config, dtype: torch.dtype) -> float:
    """Times a little of TRL's work, to choose its dtype by. The better of two trials counts."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(config.model.path, dtype=dtype)
    tokens = torch.arange(3, 35).view(8, 4)
    times = []
    for _ in range(2):
        start = time.perf_counter()
        model.generate(tokens, attention_mask=torch.ones_like(tokens), min_new_tokens=4, max_new_tokens=4)
        model(tokens, labels=tokens).loss.backward()
        times.append(time.perf_counter() - start)
    return min(times)


def time_steps(config: Config, grade: Reward, dtype: torch.dtype) -> tuple[list[float], list[int]]:
    """Returns the seconds and the generated tokens of each step after the first.

    TRL runs without activation checkpointing or a reference.
    """
    rollout = config.rollout
    cursor = PromptCursor(load_prompts(config.data.train, config.data), config.run.seed, config.data.shuffle)
    rows = [
        {"prompt": p.messages, "answer": p.answer}
        for p in cursor.take(rollout.prompts_per_step * config.run.steps)
    ]
    eos = transformers.AutoTokenizer.from_pretrained(config.model.path).eos_token_id
    samples = rollout.prompts_per_step * rollout.samples_per_prompt
    microbatch = min(samples, _MICROBATCH_TOKENS // rollout.max_new_tokens)
    ends, generated = [], []

    def reward(completions: Any, completion_ids: Any, answer: Any, **_: Any) -> list[float]:
        generated.append(sum(map(len, completion_ids)))
        return [
            grade(text[0]["content"], truth, {"truncated": ids[-1] != eos, "response_tokens": len(ids)})
            for text, ids, truth in zip(completions, completion_ids, answer, strict=True)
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
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=samples // microbatch,
            num_generations=rollout.samples_per_prompt,
            max_completion_length=rollout.max_new_tokens,
            temperature=rollout.temperature,
            top_p=rollout.top_p,
            top_k=rollout.top_k or 0,
            mask_truncated_completions=config.mask.overlong_filtering,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_list(rows)
        trl.GRPOTrainer(config.model.path, reward, settings, data, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(ends)], generated[1:]
