import pytest
import torch

from megarl.config import load_config
from megarl.engines.deltas import LOADER, obstacle_in_server, sync_mode
from megarl.engines.server import server_options
from megarl.errors import InputError
from megarl.sync.deltas import CHECKSUM_MODULUS, checksum, decode, encode, mismatched, tally
from megarl.sync.loader import apply_delta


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
    entry, data = encode("w", tensor, changed)
    unaligned = torch.cat([data[:1], data])[1:]
    decoded = decode(entry, unaligned)
    if share > 0.25:
        assert same_bits(decoded, tensor) and entry.size == tensor.nbytes
    else:
        assert torch.equal(decoded.isnan(), ~changed) and same_bits(decoded[changed], tensor[changed])
        assert entry.size == 4 * 4 + changed.sum() * (2 + dtype.itemsize)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, torch.int16), (torch.float32, torch.int32)])
def test_checksums_of_shards_add_up_and_opposite_errors_do_not_cancel(dtype, bits):
    torch.manual_seed(0)
    tensor = torch.randn(60, 50).to(dtype)
    expected = sum(x * (2 * x + 1) for x in tensor.view(bits).flatten().tolist()) % CHECKSUM_MODULUS
    for shards in ([tensor], tensor.chunk(3), tensor.chunk(2, dim=1)):
        assert sum(map(checksum, shards)) % CHECKSUM_MODULUS == expected
    tensor.view(bits)[0, :2] += torch.tensor([1, -1], dtype=bits)
    assert checksum(tensor) % CHECKSUM_MODULUS != expected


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


def test_a_models_own_loader_places_the_changes_and_what_it_loads_otherwise_is_not_vouched_for():
    model, new = SecondOfTwoRanks(), torch.ones(3, 4, 6)
    new[0, 1, 4], new[1, 2, 0], new[1, 3, 5] = 5, 6, 7
    entries, parts = zip(*map(encode, "abc", new, new != 1), strict=True)
    tallies = apply_delta(model, entries, torch.cat(parts))
    assert torch.equal(model.fused, new[:2, :, 3:])
    assert tallies.tolist() == [[12, checksum(new[0, :, 3:])], [12, checksum(new[1, :, 3:])], [0, 0]]


def test_padding_does_not_count_and_a_tensor_of_zeros_must_stay_one():
    bucket = {"w": torch.randn(6), "b": torch.zeros(3)}
    padded = list(
        tally({name: torch.cat([tensor, torch.zeros(2)]) for name, tensor in bucket.items()}).values()
    )
    assert mismatched(tally(bucket), padded) == []
    assert mismatched(tally(bucket), [[0, 0], padded[0]]) == ["w", "b"]


def test_engines_must_hold_whole_copies_and_joined_tensors_count_as_one():
    query, key, other = "l.q_a_proj.weight", "l.kv_a_proj_with_mqa.weight", "l.o_proj.weight"
    expected = tally({query: torch.randn(4), key: torch.randn(6), other: torch.randn(8)})
    joined = [2 * (a + b) for a, b in zip(expected[query], expected[key], strict=True)]
    assert mismatched(expected, [[0, 0], joined, expected[other]]) == []
    assert mismatched(expected, [[0, 0], expected[key], [8, expected[other][1] + 1]]) == [key, other]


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
    assert server_options(config, on_gpu=True)["custom_weight_loader"] == [LOADER, "mine.load"]
    assert sync_mode(load_config(None, ["model.dtype=float32"])) == "full"
    assert sync_mode(load_config(None, ["model.dtype=float32", "rollout.sync=delta"])) == "delta"
    assert "quantization" in obstacle_in_server({"custom_weight_loader": [LOADER], "quantization": "fp8"})
