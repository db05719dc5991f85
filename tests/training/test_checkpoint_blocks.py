import math
import random

import pytest
import torch

from megarl.errors import RunError
from megarl.training.checkpoint_blocks import BlockReader, boxes
from megarl.training.device import Offloader


@pytest.mark.parametrize("seed", range(50))
def test_boxes_cover_a_flat_range_in_order(seed):
    draw = random.Random(seed)
    shape = [draw.randint(1, 5) for _ in range(draw.randint(1, 3))]
    start, stop = sorted(draw.randint(0, math.prod(shape)) for _ in range(2))
    numbers, found = torch.arange(math.prod(shape)).view(shape), list(boxes(shape, start, stop))
    cuts = [tuple(slice(at, at + size) for at, size in zip(*box, strict=True)) for box in found]
    assert [n for cut in cuts for n in numbers[cut].flatten().tolist()] == list(range(start, stop))
    assert len(found) < 2 * len(shape)


def test_a_folder_without_a_checkpoint_is_named(tmp_path):
    with pytest.raises(RunError, match=f"cannot read {tmp_path}"):
        BlockReader(tmp_path)


def test_offloaded_copies_are_powers_of_two_that_add_up_to_the_tensors():
    tensors = [torch.randn(1000), torch.randn(33, 3).bfloat16()]
    expected, offloader = [tensor.clone() for tensor in tensors], Offloader(tensors)
    offloader.offload()
    sizes = [copy.nbytes for copy in offloader._copies]
    assert sum(sizes) == 4000 + 198 and all(size.bit_count() == 1 for size in sizes)
    assert [tensor.untyped_storage().nbytes() for tensor in tensors] == [0, 0]
    offloader.reload()
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
