"""Times TRL's `GRPOTrainer` on the task of a megarl recipe."""

import contextlib
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from megarl.chat.images import ImageStore, open_image
from megarl.chat.messages import images_of, text_of
from megarl.chat.processor import load_processor
from megarl.config import Config
from megarl.data import PromptCursor, load_prompts
from megarl.models.hf_config import read_architecture
from megarl.models.model_folder import model_folder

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


def _read_rows(config: Config) -> list[dict[str, Any]]:
    """Returns the prompts that megarl would visit. Images are in a column of their own, as TRL takes them."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        prompts = load_prompts(config.data.train, config.data, images=ImageStore(Path(folder)))
        cursor = PromptCursor(prompts, config.run.seed, config.data.shuffle)
        for prompt in cursor.take(config.rollout.prompts_per_step * config.run.steps):
            row: dict[str, Any] = {"prompt": prompt.messages, "answer": prompt.answer}
            if paths := images_of(prompt.messages):
                row["prompt"] = [message | {"content": text_of(message)} for message in prompt.messages]
                row["images"] = [open_image(path) for path in paths]
            rows.append(row)
    return rows


def _load(config: Config, dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns the model, with any tower frozen, and its processor or tokenizer."""
    folder = model_folder(str(config.model.path), weights=True)
    vision = read_architecture(folder, config.model).vision
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=dtype)
    if not vision:
        return model, transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(vision.prefixes))
    processor = load_processor(folder, config.model.processor)
    processor.tokenizer.padding_side = "left"
    return model, processor


def time_steps(config: Config, grade: Reward, dtype: torch.dtype) -> tuple[list[float], list[int]]:
    """Returns the seconds and the generated tokens of each step after the first.

    TRL runs without activation checkpointing or a reference.
    """
    rollout = config.rollout
    model, processor = _load(config, dtype)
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
        data = datasets.Dataset.from_list(_read_rows(config))
        trainer = trl.GRPOTrainer(
            model, reward, settings, data, processing_class=processor, callbacks=[Clock()]
        )
        trainer.train()
    return [end - start for start, end in itertools.pairwise(ends)], generated[1:]
