import json
import math
import resource

import pytest

from megarl.config import Config
from megarl.metrics.loggers import MetricsLog, drop_steps


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_each_step_is_on_disk_at_once(tmp_path):
    MetricsLog(Config(run={"dir": str(tmp_path / "run")})).write(1, {"a/b": 0.5, "n": 3, "bad": math.nan})
    assert lines(tmp_path / "run") == [{"step": 1, "format_version": 1, "a/b": 0.5, "n": 3}]


@pytest.mark.parametrize(("resumed", "attempts"), [(2, [1, 1, 2]), (4, [1, 1, 1, 1, 2])])
def test_a_resumed_run_has_each_step_once(tmp_path, resumed, attempts):
    config = Config(run={"dir": str(tmp_path)})
    log = MetricsLog(config)
    for step in range(4):
        log.write(step, {"attempt": 1})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"st')
    drop_steps(tmp_path, resumed)
    MetricsLog(config).write(resumed, {"attempt": 2})
    assert [(line["step"], line["attempt"]) for line in lines(tmp_path)] == list(enumerate(attempts))


def test_a_steps_later_metrics_join_its_line(tmp_path):
    config = Config(run={"dir": str(tmp_path)})
    log = MetricsLog(config)
    log.write(1, {"a": 1})
    log.write(1, {"a": 1, "b": 2})
    MetricsLog(config).write(1, {"val/c": 3})  # as after a resume
    assert lines(tmp_path) == [{"step": 1, "format_version": 1, "a": 1, "b": 2, "val/c": 3}]


@pytest.mark.parametrize("step", [1, 2])
def test_a_disk_that_fills_in_the_middle_of_a_line_leaves_the_file_as_it_was(tmp_path, step):
    log, path = MetricsLog(Config(run={"dir": str(tmp_path)})), tmp_path / "metrics.jsonl"
    log.write(1, {"a": 1})
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
    try:
        with pytest.raises(OSError, match=r"metrics\.jsonl"):
            log.write(step, {"val/reward/mean": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_metrics_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = MetricsLog(Config(run={"dir": str(tmp_path), "loggers": "tensorboard"}))
    log.write(3, {"reward/mean": 0.5})
    log.close()
    events = EventAccumulator(str(tmp_path / "logs" / "tensorboard")).Reload().Scalars("reward/mean")
    assert [(event.step, event.value) for event in events] == [(3, 0.5)]
