"""Search-R1's POST /retrieve: a client for their server or ours, and our server."""

import asyncio
import contextlib
import json
import math
import re
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock
from pydantic import BaseModel, Field

from nanocapo.config import Retrieval
from nanocapo.data.layouts import split_contents
from nanocapo.endpoint import Service, base_url, read_body
from nanocapo.errors import require
from nanocapo.keys import body_with_keys, public_url
from nanocapo.records import Passage
from nanocapo.search.terms import clean
from nanocapo.storage import cache_folder, digest

MAX_BODY_BYTES = 8 * 2**20
MAX_HITS = 100_000  # queries x topk, which bounds the size of a reply
_LIMITS = 'send {"queries": ["..."], "topk": 3}: at most 8 MiB, 8192 queries, topk 1000 and 100,000 hits'
_TITLED = re.compile(r"\(Title: (.*?\"|.*?)\) (.*)", re.DOTALL)  # a reranking server's document


class Remote:
    """Any reply but a whole, well-formed one is a failure, never "no hits"."""

    def __init__(self, settings: Retrieval) -> None:
        self._settings = settings
        self._url = settings.url or ""
        if not urlsplit(public_url(self._url)).path.strip("/"):
            self._url = urlsplit(self._url)._replace(path="/retrieve").geturl()
        url = public_url(self._url)
        # Ranks that share a cache folder take turns, since Search-R1's GPU index takes one request at once.
        lock = FileLock(cache_folder() / "retrievers" / f"{digest(url)}.lock")
        self._turn = contextlib.nullcontext() if settings.concurrent else lock
        # The protocol cannot say what a server holds, so what it finds stands in for that.
        probe = self.search(["first city", "who was born in the year"], 3)
        found = [[(passage.title, passage.text) for passage in hits] for hits in probe]
        self.identity = {"kind": "remote", "url": url, "probe": digest(found)}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        size = self._settings.batch
        results = []
        for start in range(0, len(queries), size):
            batch = [clean(query) for query in queries[start : start + size]]
            with self._turn, ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop
                results += thread.submit(asyncio.run, self._ask(batch, k)).result()
        return results

    async def _ask(self, queries: list[str], k: int) -> list[list[Passage]]:
        def parse(reply: Any) -> list[list[Passage]]:
            if [type(hits) for hits in reply["result"]] != [list] * len(queries):
                raise ValueError("not one list of hits a query")
            return [[_passage(hit) for hit in hits[:k]] for hits in reply["result"]]

        # Always with scores: some versions of Search-R1's server fail without them.
        request = {"queries": queries, "topk": k, "return_scores": True}
        request |= body_with_keys(self._settings.extra_body)
        async with Service(self._url, self._settings, parse) as service:
            return await service.ask(request)


def _passage(hit: dict[str, Any]) -> Passage:
    """Search-R1's web search gives no score or id, and its reranker gives a document as one string."""
    document = hit.get("document", hit)
    if isinstance(document, str):
        document = {"contents": _TITLED.sub(r"\1\n\2", document, count=1)}
    title, text = split_contents(document["contents"])
    score = float(hit.get("score") or 0.0)
    if not math.isfinite(score):
        raise ValueError("a score is not finite")
    passage_id = document.get("id")
    if passage_id is None:
        passage_id = digest(title, text)
    return Passage(str(passage_id), title, text, score)


class _Request(BaseModel):
    queries: list[str] = Field(max_length=8192, fail_fast=True)
    topk: int | None = Field(None, ge=0, le=1000)
    return_scores: bool = False


def serve(search: Callable[..., list[list[Passage]]], default_k: int, listener: socket.socket) -> None:
    """Answer requests until interrupted."""
    fastapi = require("fastapi", "serve")
    uvicorn = require("uvicorn", "serve")

    async def retrieve(http: Any) -> Any:
        body = await read_body(http, MAX_BODY_BYTES)
        if body is None:
            raise fastapi.HTTPException(413, _LIMITS)
        try:
            request = _Request.model_validate(json.loads(body))
        except (ValueError, RecursionError):
            raise fastapi.HTTPException(422, _LIMITS) from None
        k = request.topk or default_k
        if len(request.queries) * k > MAX_HITS:
            raise fastapi.HTTPException(422, _LIMITS)
        result = []
        for hits in await asyncio.to_thread(search, request.queries, k):
            result.append([_hit(passage, request.return_scores) for passage in hits])
        return fastapi.Response(json.dumps({"result": result}), media_type="application/json")

    app = fastapi.FastAPI(openapi_url=None)
    app.add_route("/retrieve", retrieve, methods=["POST"])
    print(f"serving {base_url(listener)}/retrieve", file=sys.stderr, flush=True)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run(sockets=[listener])


def _hit(passage: Passage, with_score: bool) -> dict[str, Any]:
    title = passage.title.replace("\n", " ")  # clients take the first line as the title
    document = {"id": passage.id, "contents": f'"{title}"\n{passage.text}'}
    return {"document": document, "score": passage.score} if with_score else document
