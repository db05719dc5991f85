"""Sends metrics to MLflow: to `MLFLOW_TRACKING_URI`, or else to a database in the run folder."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from megarl.config import Config
from megarl.config.keys import settings_of
from megarl.errors import InputError
from megarl.metrics.trackers.run_identity import public_config, store_id, stored_id

log = logging.getLogger(__name__)

# MLflow's limits.
_MAX_NAME = 250
_MAX_VALUE = 6000


class MlflowTracker:
    def __init__(self, config: Config, run: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # or a wrong address takes minutes
        from mlflow import MlflowClient

        database = quote(str(run / "logs" / "mlflow.db"))  # or a `?` or `%` would lead to another file
        uri = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database}"
        try:
            self._client = MlflowClient(uri)
            self._run_id = self._resume(run) or store_id(run, "mlflow", self._create(run))
            self._log_settings(config)
        except Exception as error:  # its stores and plug-ins share no base class
            raise InputError(f"run.loggers: mlflow cannot log to {uri}: {error}") from None

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Sends them in the background, so that a server that is down cannot stall or stop the run."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        points = [Metric(_mlflow_name(name), float(value), now, step) for name, value in metrics.items()]
        self._client.log_batch(self._run_id, metrics=points, synchronous=False)

    def close(self, *, finished: bool) -> None:
        from mlflow.exceptions import MlflowException

        try:
            self._client.set_terminated(self._run_id, "FINISHED" if finished else "KILLED")
        except MlflowException as error:
            log.warning("mlflow was not told that the run has ended: %s", error)

    def _resume(self, run: Path) -> str | None:
        """Returns the stored id, unless this store does not have that run."""
        from mlflow.exceptions import MlflowException

        if not (run_id := stored_id(run, "mlflow")):
            return None
        try:
            if self._client.get_run(run_id).info.lifecycle_stage != "active":
                return None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        self._client.update_run(run_id, status="RUNNING")
        return run_id

    def _create(self, run: Path) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "megarl")
        if not self._client.get_experiment_by_name(name):
            try:
                self._client.create_experiment(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run of a sweep was first
                    raise
        experiment = self._client.get_experiment_by_name(name)
        assert experiment
        return self._client.create_run(experiment.experiment_id, run_name=run.name).info.run_id

    def _log_settings(self, config: Config) -> None:
        """MLflow's parameters cannot change, so a setting that a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        logged = self._client.get_run(self._run_id).data
        params, tags = [], []
        for key, value in settings_of(public_config(config), inherited=False).items():
            name = _mlflow_name(key)
            text = (value if isinstance(value, str) else json.dumps(value, default=str))[:_MAX_VALUE]
            if name not in logged.params:
                params.append(Param(name, text))
            elif text != logged.tags.get(name, logged.params[name]):
                tags.append(RunTag(name, text))
        self._client.log_batch(self._run_id, params=params, tags=tags)


def _mlflow_name(name: str) -> str:
    """MLflow takes only names that would be safe as paths. `pass@4` becomes `pass_at_4`."""
    parts = re.sub(r"[^/\w.\- ]", "_", name.replace("@", "_at_"))[:_MAX_NAME].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:_MAX_NAME]
