"""Measures what delta weight syncs send, and checks that the engine ends with the actor's exact weights."""

import json
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from megarl.cluster.runtime import ray_session
from megarl.config import Config, load_config
from megarl.controller import runs
from megarl.engines.engine_group import EngineGroup
from megarl.engines.launcher import KEY_VARIABLE
from megarl.metrics.loggers import read_metrics
from tools.benchmarks.engines import running_engines

STEPS = 20
# The entropy term gives every step a gradient. Only the last step saves a checkpoint.
SETTINGS = [
    *("model.dtype=bfloat16", "actor.lr=1e-6", "algorithm.entropy_coef=1e-4", "rollout.sync=delta"),
    *(f"run.steps={STEPS}", f"checkpoint.every={STEPS}"),
    *("rollout.prompts_per_step=1", "rollout.max_new_tokens=8", "mask.overlong_filtering=false"),
]


@contextmanager
def launched_engine(config: Config, logs: Path) -> Iterator[EngineGroup]:
    """Launches an engine that outlives the run, so that its weights can be checked afterwards."""
    with (
        ray_session(None),
        running_engines(config, logs) as engines,
        mock.patch.dict(os.environ, {KEY_VARIABLE: engines.key}),
    ):
        yield engines


def checksums(engines: EngineGroup) -> dict[str, str]:
    """Returns SGLang's own hash of each of the engine's tensors."""
    reply = engines._request("POST", engines.urls[0], "weights_checker", {"action": "checksum"})
    return reply.json()["ranks"][0]["checksums"]


def report(recipe: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run, exported = Path(scratch, "run"), Path(scratch, "exported")
        with launched_engine(load_config(recipe, SETTINGS), Path(scratch, "logs")) as engines:
            initial = checksums(engines)
            runs.train(load_config(recipe, [*SETTINGS, f"run.dir={run}", f"rollout.urls={engines.urls[0]}"]))
            synced = checksums(engines)
            # Load the actor's weights again through an export, which shares no code with the weight sync.
            runs.export(run, exported)
            engines.post("weights_checker", action="reset_tensors")
            engines.post("update_weights_from_disk", model_path=str(exported))
            loaded = checksums(engines)
        model_bytes = json.loads((exported / "model.safetensors.index.json").read_text())["metadata"][
            "total_size"
        ]
        steps = read_metrics(run)
    sizes = [step["sync/bytes"] for step in steps]
    seconds = statistics.median(step["time/sync"] for step in steps)
    print(
        f"sync: a median of {statistics.median(sizes) / 1e6:.2f} MB ({min(sizes) / 1e6:.2f} to "
        f"{max(sizes) / 1e6:.2f}) in {seconds:.2f} s, against {model_bytes / 1e6:.0f} MB: "
        f"at most {max(sizes) / model_bytes:.1%} (target 10%)"
    )
    print(
        f"sync: after {len(steps)} steps, {sum(synced[name] == loaded[name] for name in loaded)} of "
        f"{len(loaded)} tensors are bit-identical to the checkpoint's (target all); "
        f"training changed {sum(initial[name] != loaded[name] for name in loaded)}"
    )
