"""A plug-in for coverage that writes each line of the package down when it first runs.

Coverage itself saves when a process exits, and Ray's workers, the engines and the graders are killed instead.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

PACKAGE = f"{Path(__file__).parents[1]}/megarl/"
TOOL = 4  # an id that Python has not set aside for debuggers, coverage or profilers


def coverage_init(registry, options):
    monitoring = sys.monitoring
    if "MEGARL_COVERAGE" not in os.environ or monitoring.get_tool(TOOL):
        return
    journal = Path(os.environ["MEGARL_COVERAGE"], "journal")

    def watch(code, offset):
        if code.co_filename.startswith(PACKAGE):
            monitoring.set_local_events(TOOL, code, monitoring.events.LINE)
        return monitoring.DISABLE

    def record(code, line):
        # Opened each time, as a process may fork or close its descriptors. Some tests use those up.
        with suppress(OSError):
            file = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
            try:
                os.write(file, f"{code.co_filename}:{line}\n".encode())
            finally:
                os.close(file)
        return monitoring.DISABLE

    monitoring.use_tool_id(TOOL, "megarl's line journal")
    monitoring.register_callback(TOOL, monitoring.events.PY_START, watch)
    monitoring.register_callback(TOOL, monitoring.events.LINE, record)
    monitoring.set_events(TOOL, monitoring.events.PY_START)
