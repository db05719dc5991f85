"""Downloads from a scripted hub on the loopback address, and how long the controller waits for one."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from megarl.cluster import nodes
from megarl.cluster.host import Download, DownloadProgress
from megarl.cluster.nodes import download_model
from megarl.errors import InputError, RunError
from megarl.models.model_folder import INDEX, model_folder


def fetch(monkeypatch, sizes):
    """The hosts are scripted, and a minute passes for each of the sizes.

    A second node waits for the first, as on a shared cache.
    """
    clock, lines = SimpleNamespace(now=0), []
    looks = iter(
        [
            *([DownloadProgress(size, None), DownloadProgress(0, None)] for size in sizes),
            [DownloadProgress(0, Path("m"))] * 2,
        ]
    )

    def look(method, seconds):
        clock.now += 60
        return next(looks)

    monkeypatch.setattr(nodes, "time", SimpleNamespace(monotonic=lambda: clock.now))
    hosts = SimpleNamespace(submit=lambda *_: None, wait=lambda _: None, call=look)
    return download_model(hosts, "a/b", [True, True], 100, lines.append), lines


def test_a_download_may_outlast_the_timeout_while_it_advances(monkeypatch):
    folders, lines = fetch(monkeypatch, [gb * 10**9 for gb in range(10, 471, 10)])
    assert folders == [Path("m")] * 2
    assert lines[-1] == "fetching the model: 470.0 GB so far; 0 of 2 nodes have it"
    with pytest.raises(RunError, match=r"download of a/b has made no progress for 100 s"):
        fetch(monkeypatch, [5, 6, 6, 6])


COMMIT = "c" * 40
SMALL = {"config.json": b"{}", "tokenizer.json": b"tokens", "chat_template.jinja": b"template"}
SHARDS = {"model-1-of-2.safetensors": b"1" * 7000, "model-2-of-2.safetensors": b"2" * 9000}
SHARDED = SMALL | SHARDS | {INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode()}


class Hub(BaseHTTPRequestHandler):
    """Has the model a/b. The server's `broken` maps a part of a path to the status that it gets."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if "/a/b/" not in path:
            content = None
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files
            ]
            content = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            content = json.dumps({"id": "a/b", "sha": COMMIT}).encode()
        else:
            content = files.get(path.rpartition("/")[2])
        broken = [status for part, status in self.server.broken.items() if part in path]
        self.send_response(broken[0] if broken else 200 if content else 404)
        content = b"" if broken else content or b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.broken = SHARDED | {"README.md": b"not wanted"}, {}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("broken", [{}, {"/tree/": 500}, {"/tree/": 404}, {"/api/": 403}], ids=str)
def test_a_model_arrives_whole_even_if_the_hub_cannot_list_it(hub, broken, monkeypatch):
    hub.broken = broken
    assert contents(Download("a/b", weights=False).wait(60).folder) == SMALL
    fetched = Download("a/b", weights=True).wait(60)
    assert contents(fetched.folder) == SHARDED
    assert fetched.bytes_so_far == sum(len(SHARDED[name]) for name in SHARDED.keys() - SMALL.keys())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert model_folder("a/b", weights=True) == fetched.folder


def test_a_model_without_an_index_has_one_file_of_weights(hub):
    hub.files, hub.broken = SMALL | {"model.safetensors": b"weights"}, {"/api/": 500}
    assert contents(model_folder("a/b", weights=True)) == hub.files


@pytest.mark.parametrize(("file", "status"), [("model-2-of-2.safetensors", 404), ("tokenizer.json", 401)])
def test_a_file_that_does_not_arrive_is_named(hub, file, status):
    hub.broken = {"/api/": 500, file: status}
    for _ in range(2):  # the second time, a part is in the cache
        with pytest.raises(InputError, match=f"its download from the hub failed: {file}: .*{status}"):
            model_folder("a/b", weights=True)


def test_an_unknown_model_is_refused(hub):
    with pytest.raises(InputError, match=r"a/c is not a folder, and its download from the hub failed: .*404"):
        Download("a/c", weights=True).wait(60)
