"""A mock of Sandbox Fusion's `POST /run_code`, with the fields and statuses of that server's source."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from megarl.sandbox.untrusted import run_python


def run_code(request):
    assert request["language"] == "python"
    execution = run_python(
        request["code"],
        request["stdin"],
        timeout=request["run_timeout"],
        memory_mb=request["memory_limit_MB"],
    )
    result = {"status": "Finished", "return_code": 0, "stdout": execution.stdout, "stderr": execution.stderr}
    if execution.failure == "time limit":
        result |= {"status": "TimeLimitExceeded", "return_code": None}
    elif execution.failure:
        result["return_code"] = 1
    status = "Failed" if execution.failure else "Success"
    return {"status": status, "message": "", "compile_result": None, "run_result": result, "files": {}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/run_code":
            status, reply = 404, {"detail": "Not Found"}
        elif self.server.faults:
            status, reply = self.server.faults.pop(0)()
        else:
            status, reply = 200, run_code(request)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve():
    """Yields the server. Each of its `faults` is called in turn, and gives one request's status and reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
