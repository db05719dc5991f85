"""Reads the task and the data source out of a metric's name."""

import re

_TASK = re.compile(r"(?s)task/([^/]+)/(.+)")
_DATA_SOURCE = re.compile(r"(?s)val/(?:(.+?)/)??(reward/.+|[^/]+)")


def split_metric_name(name: str) -> tuple[str, str, str]:
    """Splits `task/math/val/org/aime/pass@4` into `math`, `org/aime` and `val/pass@4`. A part may be ""."""
    task = source = ""
    if match := _TASK.fullmatch(name):
        task, name = match.groups()
    if match := _DATA_SOURCE.fullmatch(name):
        source, name = match[1] or "", f"val/{match[2]}"
    return task, source, name
