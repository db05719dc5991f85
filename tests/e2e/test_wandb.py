import subprocess
import sys

import pytest

from megarl.config import Config
from megarl.metrics.loggers import MetricsLog

pytestmark = pytest.mark.workers

# As a sweep does: two runs in one process, each with a Ray of its own. The first one crashes.
TWO_RUNS = """
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from megarl.cluster.runtime import ray_session
from megarl.config import Config
from megarl.controller import attempt


def start(self, *args):
    if "crashed" in self._config.run.dir:
        raise ZeroDivisionError
    return mock.Mock()


attempt.Attempt._start_workers = start
attempt.Loop = lambda config, *args: mock.Mock(step=config.run.steps, validate=dict)
inputs = SimpleNamespace(data=SimpleNamespace(fingerprint="", validation=()))
folder = SimpleNamespace(path=Path(sys.argv[1]), logs=None, prepare_to_start=lambda *args, fork: None)
for name in ("crashed", "finished"):
    config = Config(run={"dir": f"{sys.argv[1]}/{name}", "loggers": "wandb"})
    with suppress(ZeroDivisionError), ray_session(None):
        attempt.Attempt(config, inputs, folder, attempt.Display()).run()
"""


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))


def exit_code(run):
    from wandb.proto.wandb_internal_pb2 import Record

    # A file is a header of 7 bytes and then records, each after its checksum, length and kind.
    content, at = next(run.glob("logs/wandb/offline-run-*/*.wandb")).read_bytes(), 7
    while True:
        length = int.from_bytes(content[at + 4 : at + 6], "little")
        record = Record.FromString(content[at + 7 : at + 7 + length])
        if record.HasField("exit"):
            return record.exit.exit_code
        at += 7 + length


@pytest.mark.slow
def test_wandb_outlives_ray_and_tells_a_crash_from_an_end(tmp_path):
    result = subprocess.run([sys.executable, "-c", TWO_RUNS, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert [exit_code(tmp_path / name) for name in ("crashed", "finished")] == [1, 0]


def test_offline_run_resumes_and_holds_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["megarl", "cluster.env.HF_TOKEN=hush-hush"])
    import wandb

    config = Config(
        run={"dir": str(tmp_path), "loggers": "wandb"},
        cluster={"env": {"HF_TOKEN": "hush-hush"}},
        rollout={"sglang": {"api_key": "hush-hush", "admin-api-key": "hush-hush", "page_size": 16}},
    )
    try:
        for step in (1, 2):
            log = MetricsLog(config)
            log.write(step, {f"reward/of_step_{step}": 0.5})
            log.close()
    finally:
        wandb.teardown()
    records = list((tmp_path / "logs" / "wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in records}) == 1
    sent = b"".join(path.read_bytes() for path in records)
    assert b"reward/of_step_2" in sent and b"page_size" in sent
    assert b"hush-hush" not in sent
