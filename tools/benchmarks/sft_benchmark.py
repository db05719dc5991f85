"""Compares supervised training with TRL's `SFTTrainer`, on the same batches and optimizer, in float32.

    python -m tools.benchmarks.sft_benchmark GSM8K_TRAIN.jsonl [--steps 20] [--rows 4]

Needs TRL (the `benchmark` extra). TRL's side reads, templates and tokenises the rows by itself.
Exits with 1 if a step's losses differ by more than 1%.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools.benchmarks.commands import median_and_range, train

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 2e-5


def train_megarl(file: Path, steps: int, rows: int) -> tuple[list[float], list[float]]:
    """Returns each step's loss, and each step's seconds."""
    metrics = train(
        f"model.path={MODEL}",
        f"data={{train: {json.dumps(str(file.absolute()))}, validation: [], shuffle: false}}",
        f"run.steps={steps}",
        f"rollout.prompts_per_step={rows}",
        f"actor.lr={LEARNING_RATE}",
        "checkpoint.every=0",
        recipe="cpu/sft",
    )
    return [step["actor/loss"] for step in metrics], [step["time/step"] for step in metrics]


def train_trl(file: Path, steps: int, rows: int) -> tuple[list[float], list[float]]:
    import datasets
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def example(line: str) -> dict[str, Any]:
        """Gives TRL text, since with messages it would also train on the line break after the EOS."""
        row = json.loads(line)
        question = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
        return {"prompt": prompt, "completion": row["answer"]}

    starts = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

        on_step_end = on_train_begin

    with file.open(encoding="utf-8") as lines:
        data = datasets.Dataset.from_list(list(map(example, itertools.islice(lines, steps * rows))))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        settings = trl.SFTConfig(
            folder,
            model_init_kwargs={"dtype": torch.float32},
            bf16=False,
            use_cpu=True,
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=steps,
            per_device_train_batch_size=rows,
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(MODEL, settings, train_dataset=data, callbacks=[Clock()])
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, [end - start for start, end in itertools.pairwise(starts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, help="JSON lines with a question and an answer")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", type=int, default=4, help="rows in each step")
    arguments = vars(parser.parse_args())
    our_losses, our_seconds = train_megarl(**arguments)
    their_losses, their_seconds = train_trl(**arguments)

    print("step  megarl's loss  TRL's loss  megarl's s  TRL's s")
    for step, row in enumerate(zip(our_losses, their_losses, our_seconds, their_seconds, strict=True), 1):
        print("{:4}  {:13.6f}  {:10.6f}  {:10.2f}  {:7.2f}".format(step, *row))
    worst = max(abs(a / b - 1) for a, b in zip(our_losses, their_losses, strict=True))
    print(f"the losses differ by at most {worst:.1e} of TRL's (target 1e-2)")
    print(f"seconds per step after the first, megarl: {median_and_range(our_seconds[1:])}")
    print(f"seconds per step after the first, TRL: {median_and_range(their_seconds[1:])}")
    gain = statistics.mean(their_seconds[1:]) / statistics.mean(our_seconds[1:])
    print(f"{gain:.2f}x by the means (target 1x)")
    sys.exit(worst > 0.01)


if __name__ == "__main__":
    main()
