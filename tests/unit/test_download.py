"""How long the controller waits for a download. The hosts and the clock are scripted."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from megarl.cluster import fetching
from megarl.cluster.download import Download, Fetched
from megarl.cluster.fetching import fetch_model
from megarl.errors import InputError, RunError


def fetch(monkeypatch, sizes):
    """A minute passes for each of the sizes. A second node waits for the first, as on a shared cache."""
    clock, lines = SimpleNamespace(now=0), []
    looks = iter([*([Fetched(size, None), Fetched(0, None)] for size in sizes), [Fetched(0, Path("m"))] * 2])

    def look(method, seconds):
        clock.now += 60
        return next(looks)

    monkeypatch.setattr(fetching, "time", SimpleNamespace(monotonic=lambda: clock.now))
    hosts = SimpleNamespace(submit=lambda *_: None, wait=lambda _: None, call=look)
    return fetch_model(hosts, "a/b", [True, True], 100, lines.append), lines


def test_a_download_may_outlast_the_timeout_while_it_advances(monkeypatch):
    folders, lines = fetch(monkeypatch, [gb * 10**9 for gb in range(10, 471, 10)])
    assert folders == [Path("m")] * 2
    assert lines[-1] == "fetching the model: 470.0 GB so far; 0 of 2 nodes have it"
    with pytest.raises(RunError, match=r"nothing of a/b has arrived for cluster\.timeout"):
        fetch(monkeypatch, [5, 6, 6, 6])


def test_a_download_counts_the_bytes_on_the_hubs_bars_and_passes_its_errors_on(monkeypatch, tmp_path):
    def snapshot_download(name, allow_patterns, tqdm_class):
        if name != "a/b":
            raise OSError("no such model")
        for unit, count in (("B", 700), ("B", 900), ("it", 5000)):
            tqdm_class(total=0, unit=unit).update(count if "model*.safetensors" in allow_patterns else 1)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert Download("a/b", weights=True).wait(60) == Fetched(900, tmp_path)
    assert Download("a/b", weights=False).wait(60) == Fetched(1, tmp_path)
    with pytest.raises(InputError, match="no such model"):
        Download("a/c", weights=True).wait(60)
