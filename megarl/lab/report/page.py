"""Groups runs that differ only in their seed, and writes the page."""

import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from megarl.errors import InputError
from megarl.lab.report.runs import Run, embed, read_run
from megarl.writing import write_whole

_SAMPLE_BYTES = 9_000_000  # for all runs together; Plotly takes 5 MB more
_LENGTH_BINS = 32
# The metrics that get a chart, in the page's order.
_CHARTS = (
    r"reward/mean",
    r"reward/.+",
    r"val/(.+/)?(reward/.+|pass@\d+|truncated_fraction)",
    r"task/[^/]+/(val/)?reward/.+",
    r"rollout/truncated_fraction",
    r"rollout/response_length",
    r"mask/num_valid_samples",
    r"mask/num_\w+_filtered",
    r"task/[^/]+/(rollout/(truncated_fraction|response_length)|mask/num_(valid_samples|\w+_filtered))",
    r"advantage/num_groups_without_signal",
    r"actor/entropy",
    r"actor/kl",
    r"rollout/logprob_gap",
    r"actor/grad_norm",
    r"critic/explained_variance",
)


def write_report(paths: Sequence[Path], out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a run's file
        raise InputError(f"--out: {out} must end in .html")
    found = [run for path in paths for run in sorted(path.glob("*/seed-*/logs/..")) or [path]]
    found = list(dict.fromkeys(path.resolve() for path in found))
    runs = [read_run(path, _SAMPLE_BYTES // len(found)) for path in found]
    root = Path(os.path.commonpath([path.parent for path in found]))
    by_settings = defaultdict(list)
    for run in runs:
        by_settings[_settings(run)].append(run)
    charts = _chart_names(runs)
    data = {
        "arms": [_arm(group, root, charts) for group in by_settings.values()],
        "charts": charts,
        "runs": [{"name": str(run.path.relative_to(root)), "samples": run.samples} for run in runs],
    }
    own = files(__package__)
    parts = {
        b"STYLE": (own / "page.css").read_bytes(),
        b"PLOTLY": get_plotlyjs().encode(),
        b"DATA": embed(data),
        b"SCRIPT": (own / "page.js").read_bytes(),
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    write_whole(out, re.sub(rb"@([A-Z]+)@", lambda mark: parts[mark[1]], (own / "page.html").read_bytes()))


def _settings(run: Run) -> str:
    """What the seeds of one arm have in common."""
    if run.config is None or run.config.model.path is None:
        return str(run.path)
    return run.config.model_dump_json(exclude={"run": True, "cluster": True, "rollout": {"urls"}})


def _chart_names(runs: list[Run]) -> list[str]:
    logged = {
        name for run in runs for step in run.metrics for name, value in step.items() if _is_number(value)
    }
    never = {name for name in logged if name.endswith("_filtered")}
    never -= {name for run in runs for step in run.metrics for name in never if step.get(name)}
    names = (name for chart in _CHARTS for name in sorted(logged - never) if re.fullmatch(chart, name))
    return list(dict.fromkeys(names))


def _arm(runs: list[Run], root: Path, charts: list[str]) -> dict[str, Any]:
    values: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for step in (step for run in runs for step in run.metrics):
        for name, value in step.items():
            if _is_number(value):
                values[name][step["step"]].append(value)
    steps = sum(map(len, values["time/step"].values()))
    phases = {
        name.removeprefix("time/"): _round(sum(map(sum, by_step.values())) / steps)
        for name, by_step in values.items()
        if steps and name.startswith("time/") and name not in ("time/step", "time/validation")
    }
    # A sweep's seeds go by the name of the folder that they share.
    folders = {run.path.parent if run.path.name.startswith("seed-") else run.path for run in runs}
    configs = runs[0].config.task_configs.values() if runs[0].config else []
    caps = sorted({own.rollout.max_new_tokens for own in configs})
    return {
        "name": ", ".join(sorted(str(f.relative_to(root)) if f != root else f.name for f in folders)),
        "runs": len(runs),
        "series": {name: _band(values[name]) for name in charts if name in values},
        "phases": phases,
        "caps": caps,
        "lengths": _histograms(runs, caps),
    }


def _band(by_step: dict[float, list[float]]) -> dict[str, list[float]]:
    steps = sorted(by_step)
    band = {"step": steps, "mean": [_round(statistics.fmean(by_step[step])) for step in steps]}
    if any(len(seeds) > 1 for seeds in by_step.values()):
        band["std"] = [
            _round(statistics.stdev(by_step[step])) if len(by_step[step]) > 1 else 0 for step in steps
        ]
    return band


def _histograms(runs: list[Run], caps: list[int]) -> dict[str, list[float]]:
    """The shares of response lengths in the first and in the last tenth of the steps."""
    ends = {"first": Counter[int](), "last": Counter[int]()}
    for run in runs:
        tenth = math.ceil(len(run.lengths) / 10)
        for end, steps in (("first", run.lengths[:tenth]), ("last", run.lengths[-tenth:])):
            for counts in steps:
                ends[end].update(counts)
    longest = max([1, *caps, *ends["first"], *ends["last"]])
    width = math.ceil(longest / _LENGTH_BINS)
    tops = sorted(range(longest, 0, -width))  # so that the last bin ends at the cap
    shares = {
        end: [
            _round(sum(counts[n] for n in range(top - width + 1, top + 1)) / counts.total()) for top in tops
        ]
        for end, counts in ends.items()
        if counts
    }
    return shares | {"tokens": list(tops)}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _round(value: float) -> float:
    return float(f"{value:.4g}")
