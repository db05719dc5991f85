"""HTTP servers in SGLang's place, for faults that a real engine on gloo cannot show."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from megarl.config import load_config
from megarl.engines.engine_group import EngineGroup


class ScriptedEngine(ThreadingHTTPServer):
    """Answers every request with success, except on the paths in `script`.

    A function in `script` gets the request's body, and may return a status and a text.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.version = {}, [], "default"
        self.is_dead, self.ended = False, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def block(self, body):
        """Never answers, like an engine that waits in NCCL for a peer that has died."""
        self.ended.wait()

    def die(self, body):
        self.is_dead = True

    def posted(self, path):
        return [body for own, body in self.requests if own == path]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        engine, path = self.server, self.path[1:]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if engine.is_dead:
            return
        engine.requests.append((path, body))
        engine.version = body.get("new_version", engine.version)
        info = {"tp_size": 1, "max_req_input_len": 99, "max_total_num_tokens": 99, "page_size": 1}
        scripted = engine.script.get(path, lambda body: None)(body)
        status, text = scripted or (200, json.dumps(info | {"weight_version": engine.version}))
        if not engine.is_dead or scripted:
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *args):
        pass


@contextmanager
def scripted_engines(count, *settings):
    """Yields a real `EngineGroup`, and the scripted servers behind it."""
    servers = [ScriptedEngine() for _ in range(count)]
    urls = ",".join(server.url for server in servers)
    config = load_config(None, [f"rollout.urls=[{urls}]", "rollout.sync=full", *settings])
    nodes = mock.MagicMock(placement=mock.Mock(engines=[], trainers={}))
    with mock.patch("megarl.engines.engine_group.ServedModel"):
        engines = EngineGroup(config, nodes, first_step=0)
    try:
        engines.wait_until_ready()
        yield engines, servers
    finally:
        for server in servers:
            server.ended.set()
            server.shutdown()
            server.server_close()
