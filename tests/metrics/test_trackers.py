"""MLflow against a local store, and Prometheus through a real scrape on loopback."""

import json
import socket
import sys
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from megarl.config import Config
from megarl.errors import InputError
from megarl.metrics.loggers import MetricsLog, read_metrics
from megarl.metrics.trackers import check_loggers

METRICS = {
    "reward/mean": 0.5,
    "task/math/reward/größe": 2,
    'task/math/val/org/"ai me"/../pass@4': 0.25,
    "val/reward/mean": 0.75,
}


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)


def configure(run, logger, **sections):
    return Config(run={"dir": str(run), "loggers": logger} | sections.pop("more", {}), **sections)


@pytest.mark.parametrize(
    ("logger", "client"), [("wandb", "wandb"), ("mlflow", "mlflow"), ("prometheus", "prometheus_client")]
)
def test_a_logger_whose_client_is_not_installed_is_refused(monkeypatch, logger, client):
    monkeypatch.setitem(sys.modules, client, None)
    check_loggers(Config())
    with pytest.raises(InputError, match=rf"run\.loggers: .* install megarl\[{logger}\]"):
        check_loggers(Config(run={"loggers": logger}))


def test_a_resumed_run_goes_on_in_mlflow_without_its_secrets(tmp_path):
    from mlflow import MlflowClient

    secrets = {"cluster": {"env": {"ANY": "hush-hush"}}, "reward": {"kwargs": {"api_key": "hush-hush"}}}
    statuses, database = [], tmp_path / "run" / "logs" / "mlflow.db"
    for step, lr in ((1, 0.1), (2, 0.2)):
        log = MetricsLog(configure(tmp_path / "run", "mlflow", actor={"lr": lr}, **secrets))
        log.write(step, {name: value * step for name, value in METRICS.items()})
        log.close(finished=step == 2)
        client = MlflowClient(f"sqlite:///{database}")
        [run] = client.search_runs([client.get_experiment_by_name("megarl").experiment_id])
        statuses.append(run.info.status)
    assert statuses == ["KILLED", "FINISHED"] and run.info.run_name == "run"
    history = client.get_metric_history(run.info.run_id, "task/math/val/org/_ai me_/_/pass_at_4")
    assert [(point.step, point.value) for point in history] == [(1, 0.25), (2, 0.5)]
    assert run.data.metrics["task/math/reward/größe"] == 4 and len(run.data.metrics) == len(METRICS)
    assert (run.data.params["actor.lr"], run.data.tags["actor.lr"]) == ("0.1", "0.2")
    assert b"hush-hush" not in database.read_bytes()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]

    log = MetricsLog(configure(tmp_path / "run", "mlflow"))
    with socket.socket() as not_listening:  # stands for a server that goes down in the middle of the run
        not_listening.bind(("127.0.0.1", 0))
        log._trackers[0]._client = MlflowClient(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        log.write(3, METRICS)
        log.close()
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3


def test_mlflows_database_is_in_the_run_folder_whatever_its_name(tmp_path):
    run = tmp_path / "top 10%25, or not?"
    MetricsLog(configure(run, "mlflow")).close()
    assert list(tmp_path.iterdir()) == [run] and (run / "logs" / "mlflow.db").is_file()


def test_an_mlflow_server_that_is_down_is_named_without_its_password(tmp_path, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:hush-hush@127.0.0.1:{not_listening.getsockname()[1]}"
        )
        with pytest.raises(InputError, match=r"run\.loggers: mlflow cannot log to http://") as error:
            MetricsLog(configure(tmp_path, "mlflow"))
    assert "hush-hush" not in str(error.value)


def test_a_scrape_has_the_latest_values_on_a_loopback_port_that_ends_with_the_run(tmp_path):
    log = MetricsLog(configure(tmp_path, "prometheus"))
    log.write(1, METRICS)
    log.write(2, {"reward/mean": 1})
    [target] = json.loads((tmp_path / "logs" / "prometheus.json").read_text())[0]["targets"]
    port = int(target.rpartition(":")[2])

    def listening():
        return [
            s.laddr.ip for s in psutil.Process().net_connections() if s.laddr.port == port and not s.raddr
        ]

    assert listening() == ["127.0.0.1"]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{target}/metrics"
    ) as page:
        samples = [
            s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples
        ]
    assert {
        (s.name, s.labels["task"], s.labels["data_source"], s.labels["component"], s.value) for s in samples
    } == {
        ("megarl_step", "", "", "", 2),
        ("megarl_reward", "", "", "mean", 1),
        ("megarl_reward", "math", "", "größe", 2),
        ("megarl_val_pass_at_4", "math", 'org/"ai me"/..', "", 0.25),
        ("megarl_val_reward", "", "", "mean", 0.75),
    }
    same_port = configure(tmp_path / "other", "prometheus", more={"metrics_port": port})
    with pytest.raises(InputError, match=r"run\.metrics_port: cannot listen"):
        MetricsLog(same_port)
    log.close()
    assert not listening() and not (tmp_path / "logs" / "prometheus.json").exists()
    MetricsLog(same_port).close()  # as after a restart
