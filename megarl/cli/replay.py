"""`megarl replay`."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
import typer

from megarl.cli.common import AsJson, Difficulty, Overrides, table
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.analysis.replay import Replay


def replay(
    rollouts: Annotated[Path, typer.Argument(help="A rollout file, a run folder or a sweep folder.")],
    overrides: Overrides = None,
    cut_reward: Annotated[
        float, typer.Option(help="The reward of a row that a shorter rollout.max_new_tokens cuts.")
    ] = 0.0,
    difficulty: Difficulty = "difficulty",
    json: AsJson = False,
) -> None:
    """Compute the masks and advantages of stored rollouts, under their own settings and under others."""
    if not math.isfinite(cut_reward):
        raise InputError("--cut-reward: must be a finite number")
    from megarl.analysis.finding_runs import arms_in
    from megarl.analysis.replay import replay_rollouts

    def replayed(path: Path) -> "Replay":
        with contextlib.redirect_stdout(sys.stderr):  # a user's estimator or rule may print
            return replay_rollouts(path, overrides or [], json, cut_reward, difficulty)

    arms = [arm for arm in arms_in(rollouts) if any(arm.glob("seed-*/rollouts/*.parquet"))]
    if arms and json:
        print(orjson.dumps({"arms": {arm.name: _whole(replayed(arm)) for arm in arms}}).decode())
    elif arms:
        for arm in arms:
            print(f"== {arm.name} ==", *_describe(replayed(arm)), "", sep="\n", flush=True)
    elif json:
        print(orjson.dumps(_whole(replayed(rollouts))).decode())
    else:
        print("\n".join(_describe(replayed(rollouts))))


def _whole(result: "Replay") -> dict[str, Any]:
    return {"rows": result.rows, "metrics": result.metrics, "comparison": result.comparison}


def _describe(result: "Replay") -> Iterator[str]:
    metrics, comparison = result.metrics, result.comparison
    steps = "1 step" if result.steps == 1 else f"{result.steps} steps"
    yield f"{metrics['mask/num_valid_samples']} of {metrics['mask/num_samples']} samples train, in {steps}"
    yield from comparison["history"]
    differs = comparison["changed"] or comparison["regraded"] or comparison["rows"]["cut"]
    sides = {"what if": comparison["replayed"] | {"metrics": metrics}} if differs else {}
    sides = {"as stored": comparison["baseline"]} | sides

    def section(title: str, cells: list[dict[str, str]]) -> Iterator[str]:
        names = dict.fromkeys(name for column in cells for name in column)
        yield ""
        yield from table(
            [title, *sides], [[name, *(column.get(name, "-") for column in cells)] for name in names]
        )

    yield from section("rows (tokens)", [_losses(side) for side in sides.values()])
    yield from section("mean advantage (rows)", [_by_length(side) for side in sides.values()])
    for kind in ("difficulty", "task"):
        yield from _hidden(kind, [side["hidden"][kind] for side in sides.values()])
    yield from section("metric", [_metrics(side) for side in sides.values()])
    if differs:
        rows = comparison["rows"]
        yield (
            f"\nadvantages: {rows['sign_changed']} change sign, {rows['became_zero']} become 0, "
            f"{rows['became_nonzero']} are no longer 0"
        )
        if comparison["regraded"]:
            yield f"{comparison['regraded']:,} samples were graded again"
        if rows["cut"]:
            reward = comparison["cut_reward"]
            yield f"the shorter cap cuts {rows['cut']} rows, which get the reward {reward:g}"


def _hidden(kind: str, sides: list[dict[str, dict[str, int]]]) -> Iterator[str]:
    def shares(name: str, part: str, whole: str) -> str:
        return " -> ".join(f"{side[name][part] / max(1, side[name][whole]):.0%}" for side in sides)

    columns = {
        "masked": ("masked", "samples"),
        "groups without signal": ("groups_without_signal", "groups"),
        "tokens for nothing": ("wasted_tokens", "tokens"),
    }
    rows = [
        [name, f"{counts['groups']:,}", *(shares(name, *column) for column in columns.values())]
        for name, counts in sides[0].items()
    ]
    if rows:
        yield ""
        yield from table([kind, "groups", *columns], rows)


def _losses(side: dict[str, Any]) -> dict[str, str]:
    counts = {"trained": side["trained"]} | {f"lost to {name}": c for name, c in side["lost"].items()}
    counts |= {f"overlap of {name}": count for name, count in side["overlaps"].items()}
    return {name: f"{count['rows']:,} ({count['tokens']:,})" for name, count in counts.items()}


def _by_length(side: dict[str, Any]) -> dict[str, str]:
    cells = {
        f"{part['from']} to {part['to']} tokens": f"{part['mean']:+.3f} ({part['rows']:,})"
        if part["rows"]
        else "-"
        for part in side["advantage_by_length"]
    }
    correlation = side["length_correlation"]
    return cells | {"correlation with length": "-" if correlation is None else f"{correlation:+.3f}"}


def _metrics(side: dict[str, Any]) -> dict[str, str]:
    """Less the masks' counts, which have a table of their own."""
    shown = {name: value for name, value in side["metrics"].items() if not name.startswith("mask/")}
    return {
        name: str(value if isinstance(value, int) else round(value, 4) + 0.0) for name, value in shown.items()
    }
