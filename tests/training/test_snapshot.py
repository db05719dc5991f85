"""The changes that a delta sync finds with its snapshots, compared with two full gathers of the weights."""

import pytest
import torch

from megarl.sync.deltas import CHECKSUM_MODULUS
from tests.support.workers import layout_keys, weights_of

pytestmark = pytest.mark.workers


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("gpt_oss", "tp=2 dp=2 ep=2 etp=1"),
        ("qwen3_5_moe", "tp=2 pp=2 ep=2"),
        ("deepseek_v3", "tp=2 dp=2 ep=2 etp=2"),
    ],
)
def test_one_gather_brings_exactly_the_changes_and_the_ranks_tally_every_element_once(
    ranks, model_folder, kind, layout
):
    actor = ranks.start(model_folder(kind), "model.dtype=bfloat16", *layout_keys(layout))
    actor.workers.call("snapshot_weights")
    old = weights_of(actor)
    actor.workers.call("nudge", 1, 0.1)
    new, answers = weights_of(actor), actor.workers.call("changes_and_checksums")
    senders = answers[:: len(answers) // actor.role_config.pp]
    changes = {name: change for of_stage, _ in senders for name, change in of_stage.items()}
    assert changes.keys() == new.keys() and any((old[name] != new[name]).any() for name in new)
    for name, (values, is_wide) in changes.items():
        expected = new[name].masked_fill(new[name] == old[name], torch.nan)
        torch.testing.assert_close(torch.tensor(values), expected, rtol=0, atol=0, equal_nan=True)
        bits = (new[name].view(torch.int32) >> (0 if is_wide else 16)).flatten().tolist()
        count, checksum, *_ = answers[0][1][name]
        assert count == sum(map(bool, bits)), name
        assert (checksum - sum(x * (2 * x + 1) for x in bits)) % CHECKSUM_MODULUS == 0, name
