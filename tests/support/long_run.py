"""Stores a run of a realistic size without training: hundreds of steps, and responses of up to 8,000 tokens.

The samples are made up, from a seed. Masks, advantages, metrics and files come from megarl's own code.
"""

import json
import math
import random

import torch

from megarl.algorithms import apply_mask, load_objective
from megarl.batch import Batch, Ragged
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.loggers import MetricsLog
from megarl.metrics.validation_metrics import validation_metrics
from megarl.runs.run_folder import RunFolder
from tests.support.stored_runs import configure

CAP = 8000
GROUP_SIZE = 4
FAILING_STEP = 37  # the only step at which a grading fails
_LEVELS = ("easy", "medium", "hard")
_CHARACTERS_PER_TOKEN = 3.5
_REASONING = "".join(
    f"Take n = {n}. Then n^2 + 1 = {n * n + 1}, which leaves {(n * n + 1) % 7} modulo 7, so we go on.\n"
    for n in range(500)
)


def response_text(step, row, length, answer):
    """Its start, its middle and its end each say where it belongs."""
    half = _REASONING[: int(length * _CHARACTERS_PER_TOKEN / 2)]
    ending = "" if length == CAP else f"\nThe answer is \\boxed{{{answer}}}."
    return f"Sample {row} of step {step}.\n{half}\n(halfway through {step}/{row})\n{half}{ending}"


def _sample_batch(rng, step, prompts, skill):
    rows = []
    for row in range(prompts * GROUP_SIZE):
        prompt = row // GROUP_SIZE
        level = prompt % len(_LEVELS)
        length = min(CAP, int(rng.lognormvariate(7.6 + 0.3 * level + 0.5 * skill, 0.5)))
        is_right = length < CAP and rng.random() < skill + 0.15 * (1 - level)
        answer = 100 + prompt + (0 if is_right else rng.randint(1, 9))
        has_failed = (step, row) == (FAILING_STEP, 5)
        rows.append(
            {
                "group": prompt,
                "prompt_index": prompt,
                "prompt_ids": [1],
                "length": length,
                "truncated": length == CAP,
                "reward": math.nan if has_failed else float(is_right),
                "error": "TimeoutError: the grader took over 30 s" if has_failed else "",
                "prompt_text": f"user\nFor how many n < {500 + prompt} does 5 divide n^2 + 1?\nassistant",
                "response_text": response_text(step, row, length, answer),
                "ground_truth": json.dumps(str(100 + prompt)),
                "info": json.dumps({"rationale": f"The response gives {answer}."}),
                "extra_info": json.dumps({"difficulty": _LEVELS[level]}),
            }
        )
    fields = {name: [row[name] for row in rows] for name in rows[0]}
    lengths = torch.tensor(fields.pop("length"))
    ids = Ragged(torch.full([int(lengths.sum())], 2, dtype=torch.int32), lengths)
    return Batch(**fields, response_ids=ids, components={"accuracy": fields["reward"]})


def store_long_run(folder, *overrides, steps=200, prompts=6, gain=0.5, seed=0):
    """The chance of a right answer rises by `gain` over the run."""
    settings = [f"rollout.max_new_tokens={CAP}", "mask.overlong_filtering=true", f"run.seed={seed}"]
    config = configure(folder, *settings, *overrides)
    run, log, objective = RunFolder(config), MetricsLog(config), load_objective(config)
    rng = random.Random(f"{folder.parent.name} {folder.name}")
    with run.locked():
        run.prepare_to_start(0)
    for step in range(steps + 1):
        skill = 0.25 + gain * (1 - math.exp(-3 * step / steps))
        metrics = {}
        if step:
            batch = objective.add_targets(apply_mask(_sample_batch(rng, step, prompts, skill), config))
            run.write_rollouts(batch, step)
            retired = 40 * (step // 50)
            metrics = batch_metrics(batch, config) | {
                "data/retired_prompts": retired,
                "data/epoch_prompts": 400 - retired,
                "actor/entropy": rng.gauss(0.9 - 0.6 * skill, 0.02),
                "actor/grad_norm": rng.lognormvariate(-1.5, 0.2),
                "rollout/logprob_gap": rng.gauss(0.012, 0.001),
                "time/rollout": (seconds := rng.gauss(60 + 90 * skill, 5)),
                "time/actor": 30,
                "time/step": seconds + 30,
            }
        if step % (steps // 4) == 0:
            held_out = _sample_batch(rng, step, 30, skill)
            run.write_validation(held_out, step)
            metrics |= validation_metrics(held_out)
        log.write(step, metrics)
    return folder
