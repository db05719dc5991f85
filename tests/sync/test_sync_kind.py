"""The choice between a full sync and a delta, with scripted timings."""

import random

import pytest

from megarl.sync.broadcast_sync import SyncKindChooser


def kinds_chosen(mode, seconds, syncs):
    """Returns a letter for each sync's kind. `seconds(kind, sync)` scripts how long that sync takes."""
    chooser, kinds = SyncKindChooser(mode), ""
    for sync in range(syncs):
        kind = chooser.next
        chooser.record(kind, seconds(kind, sync))
        kinds += kind[0]
    return kinds


@pytest.mark.parametrize(("faster", "slower"), [("full", "delta"), ("delta", "full")])
def test_auto_takes_the_faster_kind_despite_warm_up_and_noise(faster, slower):
    noise = random.Random(0)

    def seconds(kind, sync):
        return (2 if kind == faster else 3) + noise.random() / 2 + 60 * (sync in (0, 2, 17))

    assert kinds_chosen("auto", seconds, 110) == "ffdd" + faster[0] * 96 + slower[0] * 2 + faster[0] * 8
    assert kinds_chosen(slower, seconds, 110) == slower[0] * 110


def test_auto_follows_deltas_that_get_slower_and_then_faster_again():
    def seconds(kind, sync):
        return 5 if kind == "full" else 9 if 10 <= sync < 50 else 1

    assert kinds_chosen("auto", seconds, 120) == "ff" + "d" * 10 + "f" * 88 + "d" * 20
