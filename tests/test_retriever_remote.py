"""Search-R1's protocol in both directions, on loopback."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from servers import Response, openai_mock
from test_retriever import ROOT, corpus_of

from nanocapo import endpoint
from nanocapo.config import Data, Retrieval
from nanocapo.errors import ServiceError, UserError
from nanocapo.records import Passage
from nanocapo.retriever import MAX_BODY_BYTES, Remote, open_retriever

HIT = {"document": {"id": 7, "contents": '"Otter"\nIt swims.\nIt dives.'}, "score": 0.5}


class Handler(BaseHTTPRequestHandler):
    """Plays the server's `script` of (status, body), then answers as Search-R1 does."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        usual = 200, json.dumps({"result": [[HIT]] * len(request["queries"])})
        status, body = self.server.script.pop(0) if self.server.script else usual
        if body == "stall":
            self.rfile.read(1)  # until the client hangs up
        elif status:
            self.send_response(status)
            self.end_headers()
            with contextlib.suppress(OSError):
                while body == "trickle":
                    self.wfile.write(b" ")
                    time.sleep(0.02)
                self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests = [], []
        server.url = f"http://127.0.0.1:{server.server_port}/retrieve"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    texts = [f"otter number{i} \u00e9\nsecond line" for i in range(8)]
    data = corpus_of(tmp_path_factory.mktemp("served") / "corpus.jsonl", *texts)
    command = [sys.executable, "retriever.py", "serve", "--corpus", data.corpus, "--port", "0", "--k", "2"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("serving")).split()[-1], data
        finally:
            server.kill()


def remote(url, **settings):
    return open_retriever(Retrieval(**{"kind": "remote", "url": url, "retries": 0, **settings}), Data())


def post(url, body):
    with contextlib.closing(HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        connection.request("POST", "/retrieve", body if isinstance(body, bytes) else json.dumps(body))
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_the_client_sends_one_batch_and_reads_contents(mock):
    assert (
        remote(mock.url).search(["a", "b"], 4) == [[Passage("7", "Otter", "It swims.\nIt dives.", 0.5)]] * 2
    )
    assert mock.requests[1:] == [{"queries": ["a", "b"], "topk": 4, "return_scores": True}]


@pytest.mark.parametrize(
    "fault",
    [
        (502, "<html>Bad Gateway</html>"),
        (200, "<html>Sign in</html>"),
        (200, '{"result": [[]]}'),
        (200, '{"result": []}'),
        (200, '{"result": [{}, ""]}'),
        (200, '{"result": [[{"document": {"contents": null}, "score": 1}], []]}'),
        (200, '{"result": [[{"document": {"contents": "x"}, "score": NaN}], []]}'),
        (200, "[" * 5000),
        (200, ""),
        (None, ""),
    ],
    ids=lambda fault: f"{fault[0]} {fault[1][:24]}",
)
def test_a_bad_reply_is_a_failure_and_no_hits_is_not(mock, fault):
    mock.script = [fault]
    with pytest.raises(ServiceError):
        remote(mock.url)
    engine = remote(mock.url)
    mock.script = [fault, (200, '{"result": [[], []]}')]
    with pytest.raises(ServiceError):
        engine.search(["a", "b"], 3)
    assert engine.search(["a", "b"], 3) == [[], []]


@pytest.mark.parametrize("how", ["stall", "trickle"])
def test_a_slow_server_meets_the_deadline(mock, how):
    mock.script = [(200, how)]
    with pytest.raises(ServiceError, match="timed out"):
        remote(mock.url, timeout=0.2)


def test_only_passing_faults_are_retried(mock):
    mock.script = [(429, "")]
    engine = remote(mock.url, retries=1)
    mock.script = [(404, "")]
    with pytest.raises(ServiceError, match="404"):
        engine.search(["a"], 1)
    assert len(mock.requests) == 3


def test_a_huge_reply_is_refused(mock, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_REPLY_BYTES", 10)
    with pytest.raises(ServiceError, match="over 10 bytes"):
        remote(mock.url)


def test_no_credential_reaches_an_identity_or_an_error(mock):
    assert "secret" not in json.dumps(remote(f"{mock.url}?key=secret").identity)
    mock.script = [(500, "secret")] * 2
    for url in (f"{mock.url}?key=secret", mock.url.replace("//", "//secret@"), "secret", None):
        with pytest.raises((UserError, ServiceError)) as error:
            remote(url)
        assert "secret" not in str(error.value)


def test_serving_changes_no_result(served):
    url, data = served
    assert urlsplit(url).hostname == "127.0.0.1"
    queries = [f"otter number{i % 9}" for i in range(300)] + ["the", "\ud800"]
    expected = open_retriever(Retrieval(), data).search(queries, 3)
    engine = remote(url.removesuffix("/retrieve"))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(engine.search, [queries] * 3, [3] * 3)) == [expected] * 3


@pytest.mark.parametrize("topk", [{}, {"topk": None}, {"topk": 0}])
def test_the_server_gives_bare_documents_and_its_default_k(served, topk):
    documents = [{"id": f"p{i}", "contents": f'""\notter number{i} \u00e9\nsecond line'} for i in (5, 0)]
    reply = post(served[0], {"queries": ["otter number5", "\ud800"], **topk})
    assert reply == (200, {"result": [documents, []]})


def test_the_server_refuses_bad_and_oversized_requests(served):
    url, _ = served
    wrong = [b"", b"\xff", b"[" * 10**5, [], {}, {"queries": "a"}, {"queries": [1]}]
    wrong += [{"queries": ["a"] * n, "topk": k} for n, k in [(1, -1), (1, 1001), (8193, 1), (101, 1000)]]
    assert [post(url, body)[0] for body in wrong] == [422] * len(wrong)
    assert post(url, b" " * (MAX_BODY_BYTES + 1))[0] == 413
    assert post(url, {"queries": []}) == (200, {"result": []})


def test_a_port_in_use_is_named(mock):
    with pytest.raises(UserError, match="choose another port"):
        endpoint.listen("127.0.0.1", mock.server_port)


@pytest.mark.parametrize(
    "hits",
    [
        [{"document": {"contents": f'"{title}"\nText.'}} for title in ("Otter (animal)", "Vole")],
        [{"document": f'(Title: "{title}") Text.', "score": -2} for title in ("Otter (animal)", "Vole")],
    ],
    ids=["web search", "reranker"],
)
def test_search_r1s_other_servers(mock, hits):
    engine = remote(mock.url, extra_body={"topk_rerank": 5})
    mock.script = [(200, json.dumps({"result": [hits]}))]
    [found] = engine.search(["a"], 5)
    assert [(p.title, p.text) for p in found] == [("Otter (animal)", "Text."), ("Vole", "Text.")]
    assert found[0].id != found[1].id and mock.requests[-1]["topk_rerank"] == 5


def test_requests_are_batched_and_take_turns(mock, monkeypatch):
    engine, post, running, peaks = remote(mock.url, batch=2), Remote._ask, [], []

    async def slow_post(*arguments):
        running.append(1)
        time.sleep(0.02)
        peaks.append(len(running))
        running.pop()
        return await post(*arguments)

    monkeypatch.setattr(Remote, "_ask", slow_post)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(engine.search, [list("abc")] * 3, [1] * 3))
    assert sorted(len(request["queries"]) for request in mock.requests[1:]) == [1, 1, 1, 2, 2, 2]
    assert max(peaks) == 1


def test_retry_after_is_obeyed(monkeypatch):
    pauses = []
    monkeypatch.setattr("anyio.sleep", lambda seconds: pauses.append(seconds) or asyncio.sleep(0))
    busy, found = Response(429, "", {"retry-after": "7"}), Response(200, {"result": [[], []]})
    with openai_mock(busy, found) as server:
        remote(server.url, retries=1)
    assert pauses == [pytest.approx(7, abs=1)]


def test_a_search_works_inside_an_event_loop(mock):
    async def search():
        return remote(mock.url).search(["a"], 1)

    assert asyncio.run(search())[0][0].title == "Otter"


def test_a_retriever_gets_its_key_and_a_proxy_gets_nothing(mock, monkeypatch):
    with openai_mock("proxied") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        remote(mock.url, extra_body={"api_key": "hunter2"})
    assert mock.requests[0]["api_key"] == "hunter2" and not proxy.requests
