"""Writes the history of a run's prompts as a Parquet file: `megarl data RUN --pass-rates FILE`."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.errors import InputError
from megarl.runs.checkpoints import checkpoints_by_step, read_progress
from megarl.utils.files import write_atomically


def write_pass_rates(run: Path, out: Path) -> tuple[int, int]:
    """Writes a row for each prompt sampled up to the newest checkpoint. Returns its step, and the rows."""
    if out.suffix.lower() != ".parquet" or out.is_dir():
        raise InputError(f"--pass-rates: {out} must be a file whose name ends in .parquet")
    checkpoints = checkpoints_by_step(run)
    if not checkpoints:
        raise InputError(f"{run} is not a run's folder with a checkpoint, which is where pass rates are kept")
    progress = read_progress(checkpoints[max(checkpoints)])
    tables = [
        position.history.table(task).filter(position.history.visits > 0)
        for task, position in sorted(progress.positions.items())
        if position.history
    ]
    if not tables:
        raise InputError(
            f"{run} has no pass rates: it sampled no responses, or an earlier release wrote its checkpoint"
        )
    table = pa.concat_tables(tables)
    if out.exists() and _columns_of(out) != table.column_names:
        raise InputError(f"--pass-rates: {out} exists and holds something else; choose another name")
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, buffer.getvalue().to_pybytes())
    except OSError as error:
        raise InputError(f"--pass-rates: cannot write {out}: {error.strerror}") from None
    return progress.step, len(table)


def _columns_of(path: Path) -> list[str]:
    try:
        return pq.read_schema(path).names
    except (OSError, pa.ArrowException):
        return []
