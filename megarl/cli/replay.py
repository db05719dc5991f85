"""`megarl replay`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import orjson
import typer


def replay(
    rollouts: Annotated[Path, typer.Argument(help="A Parquet or JSONL rollout file, or a run folder.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings, as key=value.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every row, and the metrics, as JSON.")] = False,
) -> None:
    """Compute the masks and advantages of stored rollouts, without a model."""
    from megarl.analysis.replay import replay_rollouts

    with contextlib.redirect_stdout(sys.stderr):  # a user's estimator or rule may print
        result = replay_rollouts(rollouts, overrides or [], keep_rows=json)
    metrics = result.metrics
    if json:
        print(orjson.dumps({"rows": result.rows, "metrics": metrics}).decode())
        return
    steps = "1 step" if result.steps == 1 else f"{result.steps} steps"
    print(f"{metrics['mask/num_valid_samples']} of {metrics['mask/num_samples']} samples train, in {steps}")
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"  {name:<{width}}  {value if isinstance(value, int) else round(value, 4) + 0.0}")
