"""Keeps a rollout file's images with it, and deletes those of a run that no rollout file names."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import pyarrow.parquet as pq

from megarl.batch import Batch
from megarl.chat.images import is_stored_name


def with_images_copied(batch: Batch, folder: Path) -> Batch:
    """Returns the batch naming copies of its images, in `folder`."""
    for path in {path for row in batch.images for path in row}:
        folder.mkdir(exist_ok=True)
        shutil.copy(path, folder)
    return batch.replace(images=[[str(folder / Path(path).name) for path in row] for row in batch.images])


def delete_unused_images(folder: Path, rollout_files: Iterable[Path]) -> None:
    """No episode may be running, since its images are in no file yet."""
    stored = {path.name for path in folder.glob("*.png") if is_stored_name(path.name)}
    for file in rollout_files:
        if stored and "images" in pq.read_schema(file).names:
            rows = pq.read_table(file, columns=["images"])["images"].to_pylist()
            stored -= {Path(path).name for row in rows for path in row}
    for name in stored:
        (folder / name).unlink()
