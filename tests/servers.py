"""OpenAI-compatible servers on loopback: a mock that follows a script, and `transformers serve`."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SERVED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STALL, TRICKLE, HANG_UP = object(), object(), object()  # no reply; one that never ends; a closed socket


@dataclass
class Response:
    status: int = 200
    body: dict | str = ""
    headers: dict = field(default_factory=dict)


def completion(content, finish="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}}
    usage = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
    return Response(200, {"choices": [choice | {"finish_reason": finish}], "usage": usage})


def error(status, message="it failed", headers=None):
    return Response(status, {"error": {"message": message}}, headers or {})


class _Mock(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = list(script)
        self.requests, self.headers, self.paths = [], [], []
        self.lock, self.closing = threading.Lock(), threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with mock.lock:
            step = mock.script[min(len(mock.requests), len(mock.script) - 1)]
            mock.requests.append(request)
            mock.paths.append(self.path)
            mock.headers.append({name.lower(): value for name, value in self.headers.items()})
        with suppress(ConnectionError):  # the client gave up
            self._play(step(request) if callable(step) else step)

    def _play(self, step):
        if step is STALL:
            self.server.closing.wait()
        elif step is TRICKLE:
            self.send_response(200)
            self.end_headers()
            while not self.server.closing.wait(0.02):
                self.wfile.write(b" ")
        elif step is not HANG_UP:
            if not isinstance(step, Response):
                step = error(step) if isinstance(step, int) else completion(step)
            body = (step.body if isinstance(step.body, str) else json.dumps(step.body)).encode()
            self.send_response(step.status)
            headers = {"content-type": "application/json", "content-length": len(body)} | step.headers
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def openai_mock(*script):
    """Yield a server with `url`, and the `requests` and `headers` that it has received.

    Each request gets the script's next step, and the last step repeats. A step is the reply's text (or
    None), an HTTP status, a Response, STALL, TRICKLE, HANG_UP, or a function of the request that gives one.
    """
    with _Mock(script) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mock
        finally:
            mock.closing.set()
            mock.shutdown()


@contextmanager
def transformers_serve(startup_seconds=300):
    """Yield the base URL of `transformers serve`, holding SERVED_MODEL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", SERVED_MODEL, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        # It starts workers of its own, so it gets a process group that can be killed whole.
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + startup_seconds
            while not _healthy(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    output = Path(log.name).read_text(errors="replace")
                    raise RuntimeError(f"transformers serve did not start:\n{output[-2000:]}")
                time.sleep(0.25)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
