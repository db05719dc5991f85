import sys

from megarl.analysis.loggers import MetricsLog
from megarl.config import Config


def test_offline_run_resumes_and_holds_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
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
