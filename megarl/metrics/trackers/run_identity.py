"""What a tracking service is told of a run: its id and its settings."""

import os
from pathlib import Path

from megarl.config import Config
from megarl.config.run_location import origin_of
from megarl.config.secrets import without_secrets


def stored_id(run: Path, service: str) -> str | None:
    """Returns the run's id in the service, which a resumed or moved run keeps.

    A copy of a run folder has none, since it would otherwise log into the original's charts.
    """

    def stored_in(folder: Path | None) -> str | None:
        file = _id_file(folder, service) if folder else None
        return file.read_text().strip() if file and os.access(file, os.R_OK) else None

    own = stored_in(run)
    return own if own != stored_in(origin_of(run)) else None


def store_id(run: Path, service: str, run_id: str) -> str:
    _id_file(run, service).write_text(run_id)
    return run_id


def public_config(config: Config) -> Config:
    return without_secrets(config).updated({"cluster.env": {}})


def _id_file(run: Path, service: str) -> Path:
    return run / "logs" / f"{service}_id"
