"""Ask a Search-R1 /retrieve server. Any reply but a whole, well-formed one is a failure, not "no hits"."""

import asyncio
import contextlib
import json
import math
import re
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, Self
from urllib.parse import urlsplit

import tenacity
import urllib3
from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError, model_validator

from nanocapo.config import Retrieval
from nanocapo.data.layouts import split_contents
from nanocapo.endpoint import base_url, read_body
from nanocapo.errors import ServiceError, UserError, require
from nanocapo.keys import with_keys
from nanocapo.records import Passage
from nanocapo.retries import AttemptFailed, retry_policy
from nanocapo.storage import cache_folder, digest

MAX_BODY_BYTES = 8 * 2**20
MAX_QUERIES = 8192
MAX_K = 1000
MAX_HITS = 100_000  # queries x topk, which bounds the size of a reply

SearchFunction = Callable[[list[str], int], list[list[Passage]]]


class _Request(BaseModel):
    queries: list[str] = Field(max_length=MAX_QUERIES, fail_fast=True)
    topk: int = Field(ge=0, le=MAX_K)
    return_scores: bool = False

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        if len(self.queries) * self.topk > MAX_HITS:
            raise ValueError(f"queries x topk is over {MAX_HITS}; send fewer queries at a time")
        return self


def make_app(search: SearchFunction, default_k: int) -> Any:
    fastapi = require("fastapi", "serve")
    app = fastapi.FastAPI(openapi_url=None)

    async def retrieve(request: Any) -> Any:
        if (body := await read_body(request, MAX_BODY_BYTES)) is None:
            raise fastapi.HTTPException(413, f"the body is over {MAX_BODY_BYTES} bytes; send less")
        try:
            wanted = _parse(body, default_k)
            results = await asyncio.to_thread(search, wanted.queries, wanted.topk)
        except UserError as error:
            raise fastapi.HTTPException(422, str(error)) from None
        except ServiceError as error:
            raise fastapi.HTTPException(502, str(error)) from None
        result = [[_hit(passage, wanted.return_scores) for passage in hits] for hits in results]
        return fastapi.Response(json.dumps({"result": result}), media_type="application/json")

    app.add_route("/retrieve", retrieve, methods=["POST"])
    return app


def serve(search: SearchFunction, default_k: int, listener: socket.socket) -> None:
    """Answer requests until interrupted."""
    uvicorn = require("uvicorn", "serve")
    server = uvicorn.Server(uvicorn.Config(make_app(search, default_k), log_level="warning"))
    print(f"serving {base_url(listener)}/retrieve", file=sys.stderr, flush=True)
    server.run(sockets=[listener])


def _parse(body: bytes, default_k: int) -> _Request:
    try:
        fields = json.loads(body)
        return _Request.model_validate({**fields, "topk": fields.get("topk") or default_k})
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join(map(str, first['loc'])) or 'request'}: {first['msg']}") from None
    except (ValueError, TypeError, RecursionError):
        raise UserError('the body is not a JSON object; send {"queries": ["..."], "topk": 3}') from None


def _hit(passage: Passage, with_score: bool) -> dict[str, Any]:
    title = passage.title.replace("\n", " ")  # clients take the first line as the title
    document = {"id": passage.id, "contents": f'"{title}"\n{passage.text}'}
    return {"document": document, "score": passage.score} if with_score else document


MAX_REPLY_BYTES = 256 * 2**20
_FIRST_PAUSE = 0.25  # seconds
_TITLED = re.compile(r"\(Title: (.*?\"|.*?)\) (.*)", re.DOTALL)  # a reranking server's document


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
        raise UserError("retriever.url takes no password; remove it and use a tunnel")
    path = parts.path if parts.path.strip("/") else "/retrieve"
    return f"{parts.scheme}://{parts.netloc}{path}"


def retrieve(settings: Retrieval, queries: list[str], k: int) -> list[list[Passage]]:
    """One request at a time, of at most `settings.batch` queries: `timeout` is for each."""
    size = max(1, min(settings.batch, MAX_HITS // k))
    retrying = tenacity.Retrying(**retry_policy(settings.retries, _FIRST_PAUSE))
    results = []
    for start in range(0, len(queries), size):
        try:
            with _turn(settings):
                results += retrying(_ask, settings, queries[start : start + size], k)
        except AttemptFailed as failure:
            cause = str(failure)
            advice = (
                "raise retriever.timeout or lower retriever.batch"
                if "timed out" in cause
                else "check the server"
            )
            raise ServiceError(
                f"the retriever at {public_url(settings.url)} failed ({cause}); {advice}"
            ) from None
    return results


def _turn(settings: Retrieval) -> contextlib.AbstractContextManager[Any]:
    """Ranks that share a cache folder take turns: Search-R1's GPU index takes one request at once."""
    if settings.concurrent:
        return contextlib.nullcontext()
    folder = cache_folder() / "retrievers"
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"{digest(public_url(settings.url))}.lock")


def _ask(settings: Retrieval, queries: list[str], k: int) -> list[list[Passage]]:
    # Always with scores: some versions of Search-R1's server fail without them.
    request = {"queries": queries, "topk": k, "return_scores": True}
    try:
        reply = _post(settings, request | settings.extra_body)
    except urllib3.exceptions.HTTPError as error:
        raise AttemptFailed(" ".join(str(error).split())[:200]) from None
    try:
        result = json.loads(reply)["result"]
        if len(result) != len(queries):
            raise AttemptFailed(f"{len(result)} results for {len(queries)} queries")
        return [_passages(hits, k) for hits in result]
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        raise AttemptFailed("the reply is not in Search-R1's format") from None


def _post(settings: Retrieval, request: dict[str, Any]) -> bytes:
    """Straight to the server: a proxy set for the internet would not find one on the cluster."""
    url = public_url(settings.url)
    if query := urlsplit(settings.url or "").query:
        url += f"?{query}"
    body = json.dumps(request)
    headers = {"Content-Type": "application/json"}
    deadline = time.monotonic() + settings.timeout
    options: dict[str, Any] = {"timeout": settings.timeout, "retries": False, "preload_content": False}
    with urllib3.request("POST", with_keys(url), body=body, headers=headers, **options) as response:
        if response.status != 200:
            raise AttemptFailed(
                f"HTTP {response.status}", response.status, response.headers.get("retry-after", "")
            )
        reply = bytearray()
        while chunk := response.read1(2**20):
            reply += chunk
            if time.monotonic() > deadline:  # the socket's timeout misses a reply that trickles
                raise AttemptFailed("timed out")
            if len(reply) > MAX_REPLY_BYTES:
                raise AttemptFailed(f"the reply is over {MAX_REPLY_BYTES} bytes")
    return bytes(reply)


def _passages(hits: Any, k: int) -> list[Passage]:
    """In the server's order. Its web search gives no score or id, and its reranker gives one string."""
    if not isinstance(hits, list):
        raise TypeError
    passages = []
    for hit in hits[:k]:
        document = hit.get("document", hit)
        if isinstance(document, str):
            document = {"contents": _TITLED.sub(r"\1\n\2", document, count=1)}
        title, text = split_contents(document["contents"])
        score = float(hit.get("score") or 0.0)
        if not math.isfinite(score):
            raise ValueError
        passage_id = document.get("id")
        passages.append(
            Passage(digest(title, text) if passage_id is None else str(passage_id), title, text, score)
        )
    return passages
