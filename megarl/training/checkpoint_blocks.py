"""Writes and reads *blocks*, rectangular pieces of large tensors, as a torch distributed checkpoint.

The format records each tensor's global shape, so a reader may cut it into other blocks than the writer did.
That is what lets a checkpoint resume under another parallel layout.
"""

import math
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megarl.errors import InputError, RunError

type Box = tuple[tuple[int, ...], tuple[int, ...]]  # an offset and a shape


@dataclass(frozen=True)
class Block:
    """The piece `data`, which starts at `offset` in the tensor named `key`."""

    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor

    @staticmethod
    def whole(key: str, data: Tensor) -> "Block":
        return Block(key, tuple(data.shape), (0,) * data.ndim, data)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(self.offset), self.data.shape)


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Splits the range `start:stop` of a flattened tensor into a few rectangular boxes, in order."""
    if start >= stop:
        return
    if len(shape) == 1:
        yield (start,), (stop - start,)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        whole_rows = 0 if column else (stop - start) // width
        if whole_rows:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * width
        else:
            end = min(width, column + stop - start)
            for offset, sizes in boxes(shape[1:], column, end):
                yield (row, *offset), (1, *sizes)
            start += end - column


def write_blocks(blocks: Sequence[Block], folder: Path, group: dist.ProcessGroup) -> None:
    """Writes this rank's blocks. All ranks of the group call this, and must cover each tensor once."""
    # Copying ahead would use CUDA, and in a new thread that opens a context on GPU 0.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    with _as_run_error(f"cannot write {folder}"):
        dcp.save({}, storage_writer=writer, planner=_BlockSavePlanner(blocks), process_group=group)


class BlockReader:
    """Reads from one checkpoint, without involving any other rank.

    The metadata has an entry for each stored block, and takes seconds to load for a large model. So keep
    one reader for all reads.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._files = _CachedMetadataReader(folder)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RunError(f"cannot read {folder}: {error}") from None

    def __contains__(self, key: str) -> bool:
        return key in self._files.metadata.state_dict_metadata

    def dtype(self, key: str) -> torch.dtype:
        return self._tensor_metadata(key).properties.dtype

    def read(self, blocks: Sequence[Block]) -> None:
        """Fills the blocks, reading only the stored ones that overlap them."""
        with _as_run_error(f"cannot read {self.folder}"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({}, storage_reader=self._files, planner=self._plan(blocks), no_dist=True)

    def _plan(self, blocks: Sequence[Block]) -> "_BlockLoadPlanner":
        by_key: dict[str, list[Block]] = defaultdict(list)
        for block in blocks:
            by_key[block.key].append(block)
        items = []
        for key, key_blocks in by_key.items():
            stored = self._tensor_metadata(key)
            shape = key_blocks[0].whole_shape
            # Checkpoints of format version 1 have extra rows, which pad the vocabulary.
            if stored.size[0] < shape[0] or tuple(stored.size[1:]) != shape[1:]:
                raise InputError(
                    f"cannot read {self.folder}: its {key} has the shape {tuple(stored.size)}, "
                    f"but the model needs {shape}"
                )
            items += create_read_items_for_chunk_list(key, stored, [block.chunk for block in key_blocks])
        return _BlockLoadPlanner(by_key, items)

    def _tensor_metadata(self, key: str) -> dcp.TensorStorageMetadata:
        stored = self._files.metadata.state_dict_metadata.get(key)
        if not isinstance(stored, dcp.TensorStorageMetadata):
            raise InputError(f"cannot read {self.folder}: it lacks {key}, so it belongs to another model")
        return stored


@contextmanager
def _as_run_error(action: str) -> Iterator[None]:
    """Converts torch's `CheckpointException`, which `except Exception` does not catch, to a RunError."""
    try:
        yield
    except dcp.CheckpointException as failure:
        error = next(iter(failure.failures.values()))[0]
        # Torch's own writer hides the system's error behind one about a position in the file.
        cause = "the disk may be full" if "unexpected pos" in str(error) else error
        raise RunError(f"{action}: {cause}") from failure


class _BlockSavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks = {MetadataIndex(block.key, block.offset): block for block in blocks}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, block in self._blocks.items():
            properties = TensorProperties(dtype=block.data.dtype)
            description = TensorWriteData(block.chunk, properties, torch.Size(block.whole_shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=description))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._blocks[index].data


class _CachedMetadataReader(dcp.FileSystemReader):
    """Loads the metadata once, where torch's own reader loads it again for each `dcp.load`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.metadata = super().read_metadata()

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self.metadata


class _BlockLoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, blocks: dict[str, list[Block]], items: list[dcp.ReadItem]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._blocks, self._items = blocks, items

    def create_local_plan(self) -> dcp.LoadPlan:
        return dcp.LoadPlan(self._items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._blocks[index.fqn][index.index].data
