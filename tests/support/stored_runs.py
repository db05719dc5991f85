"""Makes run folders that hold given samples, with the code that a real run uses to store them."""

import json
import math
import shutil
from pathlib import Path

from megarl.algorithms import apply_mask, load_objective
from megarl.batch import Batch
from megarl.config import load_config
from megarl.config.secrets import without_secrets
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.loggers import MetricsLog
from megarl.metrics.validation_metrics import validation_metrics
from megarl.runs.checkpoints import FORMAT_VERSION, Progress
from megarl.runs.resuming import find_start
from megarl.runs.run_folder import RunFolder

DATA = "the hash of the prompts"


def copy_release(name, into):
    """Copies the runs that a release stored in tests/releases, and points their paths at the copy."""
    folder = shutil.copytree(Path(__file__).parents[1] / "releases" / name, into / "release")
    for path in [*folder.rglob("config.yaml"), *folder.rglob("state.json")]:
        path.write_text(path.read_text().replace("/tmp/megarl-release", str(folder)))
    return folder


def samples(groups, **fields):
    """Makes a batch from groups, each given as `(difficulty, [(reward, length), ...])`.

    A sample of exactly 8 tokens is marked as truncated.
    """
    rows = [(number, level, *sample) for number, (level, group) in enumerate(groups) for sample in group]
    return Batch(
        **{
            "group": [number for number, *_ in rows],
            "prompt_index": [number for number, *_ in rows],
            "prompt_ids": [[1]] * len(rows),
            "extra_info": [
                "" if level is None else json.dumps({"difficulty": level}) for _, level, *_ in rows
            ],
            "reward": [reward for *_, reward, _ in rows],
            "response_ids": [[2] * length for *_, length in rows],
            "truncated": [length == 8 for *_, length in rows],
        }
        | fields
    )


def configure(folder, *overrides):
    return load_config(None, ["model.path=some/model", f"run.dir={folder}", *overrides])


def store_run(folder, batch, *overrides, steps=2, validation=None):
    """Starts, resumes or forks as `train` would, and ends with a checkpoint that has no weights."""
    config = configure(folder, f"run.steps={steps}", *overrides)
    run = RunFolder(config)
    start = find_start(config, folder, DATA)
    log = MetricsLog(config)
    with run.locked():
        run.prepare_to_start(start.progress.step, start.previous_config, fork=start.is_fork)
    batch = load_objective(config).add_targets(apply_mask(batch, config))
    for step in range(start.progress.step + 1, steps + 1):
        metrics = batch_metrics(batch, config)
        run.write_rollouts(batch, step)
        if validation and step == steps:
            run.write_validation(validation, step)
            metrics |= validation_metrics(validation)
        log.write(step, metrics)
    state = {
        "format_version": FORMAT_VERSION,
        "progress": Progress(steps, steps).to_json(),
        "data": DATA,
        "config": without_secrets(config).model_dump(mode="json", exclude={"cluster"}),
    }
    checkpoint = folder / "checkpoints" / f"step_{steps:06}"
    checkpoint.mkdir()
    (checkpoint / "state.json").write_text(json.dumps(state))
    return folder


def store_supervised_run(folder):
    """Stores one step of three rows without rewards. The last row, with half of the tokens, is masked."""
    batch = samples([(None, [(math.nan, length)]) for length in (2, 3, 5)], loss_multiplier=[1, 1, 0])
    return store_run(folder, batch, "algorithm.objective=sft", steps=1)
