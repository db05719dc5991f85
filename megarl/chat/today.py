"""The date that chat templates write. It is one for a whole run, or prompts would change at midnight."""

import contextlib
import os
import tempfile
from datetime import date
from pathlib import Path

from megarl.errors import InputError


def date_of_run(folder: str | None) -> date:
    """The first worker to ask writes it into the run folder, for the others and for a resumed run."""
    if folder is None or not Path(folder).is_dir():
        return date.today()
    path = Path(folder) / "date.txt"
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile("w", dir=folder, prefix=".date") as draft:
        print(date.today().isoformat(), file=draft, flush=True)
        os.link(draft.name, path)  # whole at once, and never over another's
    try:
        return date.fromisoformat(path.read_text().strip())
    except FileNotFoundError:  # a folder that is read-only, or has no links
        return date.today()
    except ValueError:
        raise InputError(f"{path} must hold a date such as 2026-01-31") from None
