"""Serves the latest value of each metric, for Prometheus to scrape."""

import json
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, start_http_server

from megarl.config import Config
from megarl.errors import InputError
from megarl.metrics.names import split_metric_name
from megarl.utils.files import write_atomically

_LABELS = ("run", "task", "data_source", "component")


class PrometheusTracker:
    def __init__(self, config: Config, run: Path) -> None:
        self._run = str(run)
        self._registry = CollectorRegistry()
        self._gauges: dict[str, Gauge] = {}
        host, port = config.run.metrics_host, config.run.metrics_port
        try:
            self._server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            raise InputError(
                f"run.metrics_port: cannot listen on {host}, port {port}: {error.strerror}. Check "
                "run.metrics_host, or set the port to 0 for any free one"
            ) from None
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        target = f"{f'[{host}]' if ':' in host else host}:{self._server.server_port}"
        self._target_file = run / "logs" / "prometheus.json"  # for Prometheus's `file_sd_configs`
        write_atomically(self._target_file, json.dumps([{"targets": [target]}]).encode())
        print(f"metrics at http://{target}/metrics", file=sys.stderr)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for full_name, value in {"step": step, **metrics}.items():
            task, source, name = split_metric_name(full_name)
            # A component is named by the user, in any alphabet, so it is a label.
            before, reward, component = name.partition("reward/")
            name = "megarl_" + re.sub(r"[^a-zA-Z0-9]", "_", (before + reward[:-1]).replace("@", "_at_"))
            if name not in self._gauges:
                self._gauges[name] = Gauge(name, "See docs/formats.md.", _LABELS, registry=self._registry)
            self._gauges[name].labels(self._run, task, source, component).set(value)

    def close(self, *, finished: bool) -> None:
        self._target_file.unlink(missing_ok=True)
        self._server.shutdown()
        self._server.server_close()
