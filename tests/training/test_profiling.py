import gzip
import json

import pytest

from megarl.algorithms import add_advantages
from megarl.controller.trainer_group import StreamedUpdate
from tests.support.workers import layout_keys

pytestmark = pytest.mark.workers


def test_each_rank_traces_the_chosen_step_and_learns_the_same(ranks, model_folder, batch, tmp_path):
    def train(*settings):
        actor = ranks.start(
            model_folder("llama"), f"run.dir={tmp_path}", *layout_keys("pp=2 lr=1e-2"), *settings
        )
        rows, metrics = add_advantages(batch, actor.config), []
        for step in (1, 2, 3):
            with actor.profiling(step):
                update = StreamedUpdate(actor, step)
                update.add(rows.select(rows.group < 2), is_last=False)
                update.add(rows.select(rows.group >= 2), is_last=True)
            metrics.append(update.result.metrics)
        return metrics

    assert train() == train("actor.profile_steps=2")
    traces = sorted((tmp_path / "logs" / "profiles").rglob("*.*"))
    assert [trace.parts[-2:] for trace in traces] == [
        ("step_000002", f"actor-{rank}.json.gz") for rank in (0, 1)
    ]
    for trace in traces:
        names = {event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
        assert "aten::mm" in names and any("Backward" in name for name in names)
