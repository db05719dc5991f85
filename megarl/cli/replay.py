"""`megarl replay`: prints what other settings would have done to a run's stored rollouts."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer

from megarl.cli.common import AsJson, Difficulty, Overrides, table
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.analysis.replay import ReplayResult

# The results under one set of settings: the `baseline` or `replayed` part of a replay's comparison.
type _Results = dict[str, Any]


def replay(
    rollouts: Annotated[Path, typer.Argument(help="A rollout file, a run folder or a sweep folder.")],
    overrides: Overrides = None,
    cut_reward: Annotated[
        float, typer.Option(help="The reward for a sample that a lower rollout.max_new_tokens truncates.")
    ] = 0.0,
    difficulty: Difficulty = "difficulty",
    json: AsJson = False,
) -> None:
    """Recompute the masks and advantages of stored rollouts, with and without your overrides."""
    if not math.isfinite(cut_reward):
        raise InputError("--cut-reward: must be a finite number")
    from megarl.analysis.finding_runs import arms_in
    from megarl.analysis.replay import replay_rollouts

    def replayed(path: Path) -> "ReplayResult":
        with contextlib.redirect_stdout(sys.stderr):  # a user's estimator or mask rule may print
            return replay_rollouts(
                path, overrides or [], keep_rows=json, cut_reward=cut_reward, difficulty_key=difficulty
            )

    # A sweep is replayed separately for each of its arms, or choices of settings.
    arms = [arm for arm in arms_in(rollouts) if any(arm.glob("seed-*/rollouts/*.parquet"))]
    if arms and json:
        print(orjson.dumps({"arms": {arm.name: _as_json(replayed(arm)) for arm in arms}}).decode())
    elif arms:
        for arm in arms:
            print(f"== {arm.name} ==", *_describe(replayed(arm)), "", sep="\n", flush=True)
    elif json:
        print(orjson.dumps(_as_json(replayed(rollouts))).decode())
    else:
        print("\n".join(_describe(replayed(rollouts))))


def _as_json(result: "ReplayResult") -> dict[str, Any]:
    return {"rows": result.rows, "metrics": result.metrics, "comparison": result.comparison}


def _describe(result: "ReplayResult") -> Iterator[str]:
    metrics, comparison = result.metrics, result.comparison
    steps = "1 step" if result.steps == 1 else f"{result.steps} steps"
    yield f"{metrics['mask/num_valid_samples']} of {metrics['mask/num_samples']} samples train, in {steps}"
    yield from comparison["history"]

    sides = {"as stored": comparison["baseline"]}
    overrides_matter = comparison["changed"] or comparison["regraded"] or comparison["rows"]["cut"]
    if overrides_matter:
        sides["with overrides"] = comparison["replayed"] | {"metrics": metrics}
    has_advantages = any(side["advantage_by_length"] for side in sides.values())

    yield from _side_by_side("samples (tokens)", sides, _mask_cells)
    if has_advantages:
        yield from _side_by_side("mean advantage (samples)", sides, _advantage_cells)
    for breakdown in ("difficulty", "task"):
        yield from _shares_table(breakdown, [side["hidden"][breakdown] for side in sides.values()])
    yield from _side_by_side("metric", sides, _metric_cells)
    if overrides_matter and (changes := list(_describe_changes(comparison, has_advantages))):
        yield from ["", *changes]


def _side_by_side(
    title: str, sides: dict[str, _Results], cells_of: Callable[[_Results], dict[str, str]]
) -> Iterator[str]:
    """Yields a table with a column for each set of settings."""
    columns = [cells_of(side) for side in sides.values()]
    labels = dict.fromkeys(label for column in columns for label in column)
    lines = [[label, *(column.get(label, "-") for column in columns)] for label in labels]
    yield ""
    yield from table([title, *sides], lines)


def _mask_cells(side: _Results) -> dict[str, str]:
    counts = {"trained": side["trained"]}
    for reason, count in side["lost"].items():
        counts[f"masked: {reason}"] = count
    for reasons, count in side["overlaps"].items():
        counts[f"overlap of {reasons.replace('+', ' and ')}"] = count
    return {label: f"{count['rows']:,} ({count['tokens']:,})" for label, count in counts.items()}


def _advantage_cells(side: _Results) -> dict[str, str]:
    cells = {}
    for length_bin in side["advantage_by_length"]:
        label = f"{length_bin['from']} to {length_bin['to']} tokens"
        cells[label] = f"{length_bin['mean']:+.3f} ({length_bin['rows']:,})" if length_bin["rows"] else "-"
    correlation = side["length_correlation"]
    cells["correlation with length"] = "-" if correlation is None else f"{correlation:+.3f}"
    return cells


def _metric_cells(side: _Results) -> dict[str, str]:
    cells = {}
    for name, value in side["metrics"].items():
        if not name.startswith("mask/"):  # those have a table of their own
            # Adding 0.0 turns -0.0 into 0.0.
            cells[name] = str(value if isinstance(value, int) else round(value, 4) + 0.0)
    return cells


def _shares_table(breakdown: str, sides: list[dict[str, dict[str, int]]]) -> Iterator[str]:
    """Yields a line for each difficulty or task. With overrides, a cell reads "stored -> replayed"."""
    from megarl.analysis.mask_statistics import SHARES

    def cell(label: str, part: str, whole: str) -> str:
        return " -> ".join(f"{side[label][part] / max(1, side[label][whole]):.0%}" for side in sides)

    lines = [
        [label, f"{counts['groups']:,}", *(cell(label, part, whole) for part, whole in SHARES.values())]
        for label, counts in sides[0].items()
    ]
    if lines:
        yield ""
        yield from table([breakdown, "groups", *SHARES], lines)


def _describe_changes(comparison: dict[str, Any], has_advantages: bool) -> Iterator[str]:
    changed = comparison["rows"]
    if has_advantages:
        yield (
            f"with the overrides, {changed['sign_changed']} advantages change sign, "
            f"{changed['became_zero']} become 0, and {changed['became_nonzero']} are no longer 0"
        )
    if comparison["regraded"]:
        yield f"{comparison['regraded']:,} samples were graded again"
    if changed["cut"]:
        yield (
            f"the lower rollout.max_new_tokens truncates {changed['cut']} samples, "
            f"which get the reward {comparison['cut_reward']:g} (--cut-reward)"
        )
