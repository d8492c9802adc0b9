"""Ask a Search-R1 /retrieve server. Any reply but a whole, well-formed one is a failure, not "no hits"."""

import json
import math
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from support.config import Retrieval
from support.corpus.layouts import split_contents
from support.errors import ServiceError, UserError
from support.records import Passage
from support.search.retrieve_server import MAX_HITS
from support.storage import digest

MAX_REPLY_BYTES = 256 * 2**20
_BATCH = 256  # queries a request


def public_url(url: str | None) -> str:
    """Check the URL, and return it without its query string, which may hold a key."""
    try:
        parts = urlsplit(url or "")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not all("!" <= character <= "~" for character in url or ""):
        raise UserError("retriever.url is missing or malformed; write it as http://127.0.0.1:8000/retrieve")
    if "@" in parts.netloc:
        raise UserError("a password in retriever.url would be saved with the run; remove it and use a tunnel")
    return f"{parts.scheme}://{parts.netloc}{parts.path if parts.path.strip('/') else '/retrieve'}"


def retrieve(settings: Retrieval, queries: list[str], k: int) -> list[list[Passage]]:
    size = max(1, min(_BATCH, MAX_HITS // k))
    batches = [queries[start : start + size] for start in range(0, len(queries), size)]
    return [hits for batch in batches for hits in _with_retries(settings, batch, k)]


def _with_retries(settings: Retrieval, queries: list[str], k: int) -> list[list[Passage]]:
    # Always with scores: some versions of Search-R1's server fail without them.
    request = json.dumps({"queries": queries, "topk": k, "return_scores": True}).encode()
    for attempt in range(settings.retries + 1):
        if attempt:
            time.sleep(min(0.25 * 2 ** (attempt - 1), 8))
        try:
            status, reply = _post(settings, request)
            if status == 200:
                return _parse(reply, len(queries), k)
            cause = f"HTTP {status}"
            if status < 500 and status not in (408, 429):
                break  # asking again would get the same answer
        except (OSError, HTTPException, ServiceError) as error:
            cause = " ".join(str(error).split())[:200] or type(error).__name__
    raise ServiceError(f"the retriever at {public_url(settings.url)} failed ({cause}); check the server")


def _post(settings: Retrieval, request: bytes) -> tuple[int, bytearray]:
    """Straight to the server: a proxy set for the internet would not find one on the cluster."""
    url, query = urlsplit(public_url(settings.url)), urlsplit(settings.url or "").query
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    deadline = time.monotonic() + settings.timeout
    with closing(connect(url.netloc, timeout=settings.timeout)) as connection:
        target = f"{url.path}?{query}" if query else url.path
        connection.request("POST", target, request, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            reply = bytearray()
            while chunk := response.read1(2**20):
                reply += chunk
                if time.monotonic() > deadline:  # the socket's timeout misses a reply that trickles
                    raise ServiceError("timed out")
                if len(reply) > MAX_REPLY_BYTES:
                    raise ServiceError(f"the reply is over {MAX_REPLY_BYTES} bytes")
            return response.status, reply


def _parse(reply: bytearray, queries: int, k: int) -> list[list[Passage]]:
    try:
        result = json.loads(reply)["result"]
        if len(result) != queries:
            raise ServiceError(f"{len(result)} results for {queries} queries")
        if not all(isinstance(hits, list) for hits in result):
            raise TypeError
        return [[_passage(hit) for hit in hits[:k]] for hits in result]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise ServiceError("the reply is not in Search-R1's format") from None


def _passage(hit: Any) -> Passage:
    document, score = hit["document"], float(hit["score"])
    if not isinstance(document["contents"], str) or not math.isfinite(score):
        raise ValueError
    title, text = split_contents(document["contents"])
    return Passage(str(document.get("id", digest(title, text))), title, text, score)
