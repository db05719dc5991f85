from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.config import load_config
from megarl.engines.delta_support import DELTA_LOADER, obstacle_in_server, sync_mode
from megarl.engines.server_args import server_options
from megarl.errors import InputError
from megarl.sync.deltas import CHECKSUM_MODULUS, accepted_checksums, checksum, decode, encode, find_mismatches
from megarl.sync.loader import apply_delta


def hash_of(tensor):
    return checksum(tensor)[1]


def checksums(bucket):
    return {name: checksum(tensor).tolist() for name, tensor in bucket.items()}


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("share", [0, 1e-5, 0.02, 0.2, 0.9])
def test_a_delta_holds_exactly_the_changes(dtype, share):
    torch.manual_seed(0)
    tensor, changed = torch.randn(401, 499).to(dtype), torch.rand(401, 499) < share
    if share:
        edges = [0, 2**15, 2**16 - 1, 2**16, tensor.numel() - 1]
        changed.view(-1)[edges] = True
        tensor.view(-1)[edges] = torch.tensor([-0.0, torch.inf, 1e-39, 0.0, -3.0], dtype=dtype)
    header, data = encode({"w": tensor.masked_fill(~changed, torch.nan)})
    unaligned = torch.cat([data[:1], data])[1:]
    decoded = decode(header, unaligned)["w"]
    assert torch.equal(decoded.isnan(), ~changed) and same_bits(decoded[changed], tensor[changed])
    assert len(data) == (tensor.nbytes if share > 0.25 else 4 * 4 + changed.sum() * (2 + dtype.itemsize))


def random_delta(tensors, shares):
    """Returns a delta with odd sizes and mixed dtypes. `shares` has each dtype's fraction of changes."""
    bucket = {}
    for number in range(tensors):
        dtype = list(shares)[number % len(shares)]
        tensor = torch.randn(torch.randint(1, 300, [1 + number % 2]).tolist()).to(dtype)
        bucket[f"w{number}"] = tensor.masked_fill(torch.rand(tensor.shape) >= shares[dtype], torch.nan)
    return bucket


@pytest.mark.parametrize("wide_share", [0, 0.1, 1])
@pytest.mark.parametrize("narrow_share", [0, 0.1, 1])
def test_a_bucket_of_mixed_dtypes_comes_back_as_it_was(wide_share, narrow_share):
    torch.manual_seed(0)
    bucket = random_delta(24, {torch.bfloat16: narrow_share, torch.float32: wide_share, torch.float16: 0.1})
    decoded = decode(*encode(bucket))
    assert decoded.keys() == bucket.keys()
    for name, tensor in bucket.items():
        torch.testing.assert_close(decoded[name], tensor, rtol=0, atol=0, equal_nan=True)


class Operations(TorchDispatchMode):
    """Counts the operations that would launch work on a GPU, which views do not."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += not func.is_view
        return func(*args, **(kwargs or {}))


def test_a_bucket_takes_the_same_few_operations_and_one_wait_however_many_tensors_it_has():
    torch.manual_seed(0)
    counts = []
    for bucket in (random_delta(tensors, {torch.bfloat16: 0.02}) for tensors in (2, 200)):
        with Operations() as operations:
            decode(*encode(bucket))
        counts.append(+operations.counts)
    assert counts[0] == counts[1] and counts[0].total() < 25
    assert [counts[0][waiting] for waiting in ("_local_scalar_dense", "nonzero", "bincount")] == [1, 0, 0]


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, torch.int16), (torch.float32, torch.int32)])
def test_checksums_of_shards_add_up_and_opposite_errors_do_not_cancel(dtype, bits):
    torch.manual_seed(0)
    tensor = torch.randn(60, 50).to(dtype)
    expected = sum(x * (2 * x + 1) for x in tensor.view(bits).flatten().tolist()) % CHECKSUM_MODULUS
    for shards in ([tensor], tensor.chunk(3), tensor.chunk(2, dim=1)):
        assert sum(map(hash_of, shards)) % CHECKSUM_MODULUS == expected
    tensor.view(bits)[0, :2] += torch.tensor([1, -1], dtype=bits)
    assert hash_of(tensor) % CHECKSUM_MODULUS != expected


class SecondOfTwoRanks(torch.nn.Module):
    """Holds the right halves of `a` and `b` in one parameter, and replaces `c` rather than copy into it."""

    def __init__(self):
        super().__init__()
        self.fused, self.c = torch.nn.Parameter(torch.ones(2, 4, 3)), torch.nn.Parameter(torch.ones(4, 6))

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name == "c":
                self.c.data = tensor
            else:
                self.fused.data["ab".index(name)] = tensor[:, 3:]


def test_the_models_loader_places_the_changes_and_a_tensor_not_copied_in_gets_no_checksum():
    model, new = SecondOfTwoRanks(), torch.ones(3, 4, 6)
    new[0, 1, 4], new[1, 2, 0], new[1, 3, 5] = 5, 6, 7
    held = apply_delta(model, *encode(dict(zip("abc", new.masked_fill(new == 1, torch.nan), strict=True))))
    assert torch.equal(model.fused, new[:2, :, 3:])
    assert held.tolist() == [[12, hash_of(new[0, :, 3:])], [12, hash_of(new[1, :, 3:])], [0, 0]]


class LoadsInReverse(torch.nn.ParameterDict):
    def load_weights(self, tensors):
        for name, tensor in reversed(list(tensors)):
            self[name].data[1:].copy_(tensor[1:])


def test_a_tensor_that_a_loader_keeps_for_later_still_gets_its_own_checksum():
    dtypes = {"a": torch.bfloat16, "b": torch.float32, "c": torch.bfloat16}
    new = {name: torch.randn(5).to(dtype) for name, dtype in dtypes.items()}
    header, message = encode(new)
    model = LoadsInReverse({name: torch.zeros_like(tensor) for name, tensor in new.items()})
    held = dict(zip(header["manifest"]["names"], apply_delta(model, header, message).tolist(), strict=True))
    assert held == checksums({name: tensor[1:] for name, tensor in new.items()})


@pytest.mark.parametrize("held_as", [torch.float32, torch.bfloat16])
def test_an_engine_may_round_a_float32_tensor_to_bfloat16_but_not_drift(held_as):
    new = torch.randn(9, generator=torch.Generator().manual_seed(0))
    new[0] = 0  # which this loader skips
    model, expected = (
        LoadsInReverse({"w": new.to(held_as, copy=True)}),
        {"w": accepted_checksums(new).tolist()},
    )

    def failures():
        [held] = apply_delta(model, *encode({"w": torch.full_like(new, torch.nan)})).tolist()
        return find_mismatches(expected, {"w": held})

    assert failures() == []
    model["w"].data.view(torch.uint8)[held_as.itemsize] ^= 1  # the last bit of one element
    assert failures() == ["w"]


def test_padding_does_not_count_and_a_tensor_of_zeros_must_stay_one():
    bucket = {"w": torch.randn(6), "b": torch.zeros(3)}
    padded = checksums({name: torch.cat([tensor, torch.zeros(2)]) for name, tensor in bucket.items()})
    assert find_mismatches(checksums(bucket), padded) == []
    assert find_mismatches(checksums(bucket), {"w": [0, 0], "b": padded["w"]}) == ["w", "b"]


def test_engines_must_hold_whole_copies_and_fused_tensors_count_as_one():
    query, key, other = "l.q_a_proj.weight", "l.kv_a_proj_with_mqa.weight", "l.o_proj.weight"
    expected = checksums({query: torch.randn(4), key: torch.randn(6), other: torch.randn(8)})
    joined = [2 * (a + b) for a, b in zip(expected[query], expected[key], strict=True)]
    assert find_mismatches(expected, {query: [0, 0], key: joined, other: expected[other]}) == []
    wrong = {query: [0, 0], key: expected[key], other: [8, expected[other][1] + 1]}
    assert find_mismatches(expected, wrong) == [key, other]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("cluster.colocate=true", "drop their weights"),
        ("rollout.quantization=fp8", "its whole block"),
        ("rollout.sglang.quantization=fp8", "quantization"),
        ("rollout.sglang.speculative-algo=EAGLE", "draft model"),
        ("rollout.sglang.startup_weight_load_mode=overlap", "no custom loader"),
    ],
)
def test_where_a_delta_cannot_work_auto_sends_all_and_delta_is_refused(setting, reason):
    config = load_config(None, [setting])
    assert sync_mode(config) == "full"
    assert "custom_weight_loader" not in server_options(config, on_gpu=True)
    with pytest.raises(InputError, match=f"rollout.sync: .*{reason}"):
        server_options(load_config(None, [setting, "rollout.sync=delta"]), on_gpu=True)


def test_the_loader_joins_the_users_own_and_float32_has_deltas_only_on_request():
    config = load_config(None, ["rollout.sglang.custom_weight_loader=[mine.load]"])
    assert server_options(config, on_gpu=True)["custom_weight_loader"] == [DELTA_LOADER, "mine.load"]
    assert sync_mode(load_config(None, ["model.dtype=float32"])) == "full"
    assert sync_mode(load_config(None, ["model.dtype=float32", "rollout.sync=delta"])) == "delta"
    assert "quantization" in obstacle_in_server(
        {"custom_weight_loader": [DELTA_LOADER], "quantization": "fp8"}
    )
