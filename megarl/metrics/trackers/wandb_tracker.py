"""Sends metrics to Weights & Biases."""

import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from megarl.config import Config
from megarl.metrics.trackers.run_identity import public_config, store_id, stored_id


def wandb_id(run: Path) -> str:
    return stored_id(run, "wandb") or store_id(run, "wandb", uuid.uuid4().hex[:16])


class WandbTracker:
    def __init__(self, config: Config, run: Path) -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "megarl"),
            name=os.environ.get("WANDB_NAME", run.name),
            id=wandb_id(run),
            resume="allow",
            dir=run / "logs",
            config=public_config(config).model_dump(mode="json"),
            # The command line and the console may hold secrets, and this host's load is not the cluster's.
            settings=wandb.Settings(
                console="off", x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True
            ),
        )
        # A resumed run may repeat steps, but W&B's built-in step counter cannot go back.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self, *, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)
