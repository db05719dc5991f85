"""How tensors are packed into the messages of a weight sync."""

import torch

from megarl.sync.buckets import flatten, pack_buckets


def test_buckets_are_bounded_and_a_large_tensor_goes_alone():
    sizes = {"a": 3, "b": 1, "c": 1, "d": 9, "e": 2}
    packed = list(pack_buckets(((name, torch.full((n, 1), float(n))) for name, n in sizes.items()), limit=16))
    assert ["".join(bucket) for bucket in packed] == ["ab", "c", "d", "e"]
    manifest, flat = flatten(packed[0])
    assert manifest == {"names": ["a", "b"], "dtypes": ["float32"] * 2, "shapes": [[3, 1], [1, 1]]}
    assert flat.view(torch.float32).tolist() == [3, 3, 3, 1]


def test_tensors_that_sglang_fuses_share_a_bucket_and_none_is_lost():
    order = [
        "0.q_a_proj.weight",
        "0.q_b_proj.weight",
        "1.kv_a_proj_with_mqa.weight",
        "0.kv_a_proj_with_mqa.weight",
    ]
    names = [f"layers.{name}" for name in order]
    packed = [list(bucket) for bucket in pack_buckets(((name, torch.ones(4)) for name in names), limit=1)]
    assert packed == [[names[1]], [names[0], names[3]], [names[2]]]


def test_each_tensor_of_a_message_starts_at_a_multiple_of_its_elements_size():
    dtypes = {"a": torch.float8_e4m3fn, "b": torch.bfloat16, "c": torch.float32}
    manifest, flat = flatten({name: torch.ones(3, 3).to(dtype).T for name, dtype in dtypes.items()})
    parts = flat.split([9 * dtypes[name].itemsize for name in manifest["names"]])
    for name, part in zip(manifest["names"], parts, strict=True):
        assert part.view(dtypes[name]).float().tolist() == [1] * 9
