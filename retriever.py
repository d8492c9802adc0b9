"""BM25, dense (faiss) and remote search behind one interface, each with or without a reranker.

    python retriever.py search --corpus C "a query"    # or queries on stdin; one JSON list a line
    python retriever.py index --corpus C --kind dense  # build ahead of a run
    python retriever.py serve --corpus C --port 8000   # Search-R1's POST /retrieve

For another kind of search, write a class with `search` and `identity`, and name it in `open_retriever` and in
config.Retrieval.kind.
"""

import argparse
import asyncio
import contextlib
import json
import math
import re
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Protocol
from urllib.parse import urlsplit

import bm25s
import numpy as np
from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError
from tqdm import tqdm

from nanocapo.config import Data, Retrieval
from nanocapo.data.layouts import split_contents
from nanocapo.endpoint import Service, base_url, listen, read_body
from nanocapo.errors import UserError, require, run_command
from nanocapo.keys import body_with_keys, public_url
from nanocapo.records import Passage
from nanocapo.search.index import DAMAGED, Index, open_index, user_error
from nanocapo.search.terms import LINK, TERMS_VERSION, clean, named_first, terms
from nanocapo.storage import cache_folder, digest, read_json, write_json

MAX_BODY_BYTES = 8 * 2**20
MAX_HITS = 100_000  # queries x topk, which bounds the size of a reply
_LIMITS = 'send {"queries": ["..."], "topk": 3}: at most 8 MiB, 8192 queries, topk 1000 and 100,000 hits'
_TITLED = re.compile(r"\(Title: (.*?\"|.*?)\) (.*)", re.DOTALL)  # a reranking server's document


class Retriever(Protocol):
    identity: dict[str, Any]  # JSON that differs when results may; it holds no path and no credential

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        """Up to `k` (1 or more) passages a query, best first. Blocks, and raises ServiceError on failure."""


def open_retriever(settings: Retrieval, data: Data) -> Retriever:
    """Build or load the index of `data.corpus`, or check that the remote server answers."""
    plain_bm25 = settings.kind == "bm25" and not settings.reranker  # other scores have no natural zero
    if settings.mention_weight != 1 and not (settings.title_depth and plain_bm25):
        raise UserError("retriever.mention_weight needs title_depth, and bm25 with no reranker; set it to 1")
    if settings.url and settings.kind != "remote":
        raise UserError(f"a {settings.kind} retriever takes no url; set retriever.kind=remote or remove it")

    retriever: Retriever
    if settings.kind == "bm25":
        retriever = BM25(settings, data)
    elif settings.kind == "dense":
        from nanocapo.search.dense import Dense  # slow to import

        retriever = Dense(settings, data)
    else:
        retriever = Remote(settings)
    if settings.reranker:
        from nanocapo.search.dense import Reranked

        retriever = Reranked(retriever, settings)
    if settings.title_depth:
        retriever = ByTitle(retriever, settings.title_depth, settings.mention_weight)
    return retriever


class BM25:
    """Lucene's BM25 over title and text, with English stemming and stop words."""

    def __init__(self, settings: Retrieval, data: Data) -> None:
        recipe: dict[str, Any] = {"kind": "bm25"}
        if not settings.index:  # new terms rebuild a cached index; one in the user's folder keeps its own
            recipe["terms"] = TERMS_VERSION
        self._index = open_index(data, recipe, _build_bm25, settings.index)
        folder = self._index.folder
        file = folder / "terms.json"
        self._version = read_json(file)["terms"] if file.exists() else 1
        with user_error(DAMAGED.format(folder)):
            self._bm25 = bm25s.BM25.load(folder, mmap=True, allow_pickle=False, show_progress=False)
        self.identity = {"kind": "bm25", "terms": self._version, "corpus": self._index.corpus_hash}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        results = []
        for query in queries:
            words = terms(clean(query), self._version)
            ids = self._bm25.get_tokens_ids(words)
            scores = self._bm25.get_scores_from_ids(ids)  # [passages]
            rows = np.flatnonzero(scores > 0)  # a passage that shares no word is not a hit
            results.append(self._index.best(rows, scores[rows], k))
        return results


def _build_bm25(index: Index) -> None:
    vocabulary: dict[str, int] = {}
    documents = []
    for row in tqdm(range(len(index)), "indexing", unit=" passages", delay=2):
        passage = index.passage(row)
        words = terms(f"{passage.title}\n{passage.text}")
        documents.append([vocabulary.setdefault(word, len(vocabulary)) for word in words])
    if not vocabulary:
        raise UserError("the corpus has no word to search by; check data.corpus and data.columns")
    bm25 = bm25s.BM25()
    bm25.index((documents, vocabulary), create_empty_token=False, show_progress=len(index) > 100_000)
    bm25.save(index.folder, show_progress=False)
    write_json(index.folder / "terms.json", {"terms": TERMS_VERSION})


class ByTitle:
    """Another retriever, but a page that the query names as [[Title]] comes first if it is within `depth`."""

    def __init__(self, first: Retriever, depth: int, mention_weight: float) -> None:
        self._first = first
        self._depth = depth
        self._mention_weight = mention_weight
        self.identity = first.identity | {"title_depth": depth}
        if mention_weight != 1:
            self.identity["mention_weight"] = mention_weight

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        naming = [query for query in queries if LINK.search(query)]
        others = [query for query in queries if query not in naming]
        results = dict(zip(others, self._first.search(others, k)))
        without_brackets = [LINK.sub(r" \1 ", query).strip() for query in naming]
        deep_results = self._first.search(without_brackets, max(k, self._depth))
        for query, hits in zip(naming, deep_results):
            results[query] = named_first(query, hits, self._mention_weight)[:k]
        return [results[query] for query in queries]


# Search-R1's POST /retrieve: a client for their server or ours, and our server.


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["search", "index", "serve"])
    parser.add_argument("queries", nargs="*", default=[], help="to search for (default: the lines of stdin)")
    parser.add_argument("--corpus", action="append", help="a file or folder; may be repeated")
    parser.add_argument("--column", action="append", default=[], help="OURS=THEIRS, as in text=body")
    parser.add_argument("--chunk-words", type=int, default=Data().chunk_words, help="for a folder of text")
    parser.add_argument("--k", type=int, default=5, help="hits a query (default: 5)")
    parser.add_argument("--host", default="127.0.0.1", help="to serve on (default: this machine only)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    for name in Retrieval.model_fields:
        flag = "--" + name.replace("_", "-")
        parse = json.loads if name == "extra_body" else str
        parser.add_argument(flag, type=parse, help=f"retriever.{name} of a config")
    args = parser.parse_intermixed_args()

    if args.k < 1:
        raise UserError("--k asks for no hits; give 1 or more")
    if not args.kind:
        args.kind = "remote" if args.url else "dense" if args.encoder or args.factory else "bm25"
    given = {name: value for name in Retrieval.model_fields if (value := getattr(args, name)) is not None}
    try:
        columns = dict(pair.split("=", 1) for pair in args.column)
        data = Data(corpus=args.corpus, columns=columns, chunk_words=args.chunk_words)
        settings = Retrieval.model_validate(given, strict=False)  # flags arrive as text
    except ValidationError as error:
        mistake = error.errors()[0]
        raise UserError(f"{mistake['loc'][0]}: {mistake['msg']}") from None
    except ValueError:
        raise UserError("--column needs two names; write it as OURS=THEIRS, such as text=body") from None

    if args.command == "serve":
        with listen(args.host, args.port) as listener:
            serve(open_retriever(settings, data).search, args.k, listener)
        return
    retriever = open_retriever(settings, data)
    if args.command == "index":
        print(json.dumps(retriever.identity))
        return
    lines = (line.decode(errors="replace").strip() for line in sys.stdin.buffer)
    for query in args.queries or lines:
        [hits] = retriever.search([query], args.k)
        print(json.dumps(hits, default=asdict), flush=True)


if __name__ == "__main__":
    run_command(main)
