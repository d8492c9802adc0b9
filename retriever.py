"""BM25, dense (faiss) and remote search behind one interface, each with or without a reranker.

    python retriever.py search --corpus C "a query"    # or queries on stdin; one JSON list a line
    python retriever.py index --corpus C --kind dense  # build ahead of a run
    python retriever.py serve --corpus C --port 8000   # Search-R1's POST /retrieve

For another kind of search, write a class with `search` and `identity` and name it in `open_retriever`.
"""

import argparse
import functools
import json
import sys
from dataclasses import asdict, replace
from typing import Any, Protocol

import bm25s
import numpy as np
import Stemmer
from pydantic import ValidationError
from tqdm import tqdm

from nanocapo.config import Data, Retrieval
from nanocapo.endpoint import listen
from nanocapo.errors import UserError, run_command
from nanocapo.records import Passage
from nanocapo.search.index import DAMAGED, Index, open_index, user_error
from nanocapo.search.remote import Remote, serve
from nanocapo.search.terms import LINK, TERMS_VERSION, clean, named_first, terms
from nanocapo.storage import read_json, write_json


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
        retriever = Reranked(retriever, settings)
    if settings.title_depth:
        retriever = ByTitle(retriever, settings.title_depth, settings.mention_weight)
    return retriever


class BM25:
    """Lucene's BM25 over title and text, with English stemming and stop words."""

    def __init__(self, settings: Retrieval, data: Data) -> None:
        # When the terms change, an index in the cache is built again. One in the user's folder keeps its own.
        recipe = {"kind": "bm25"} if settings.index else {"kind": "bm25", "terms": TERMS_VERSION}
        self._index = open_index(data, recipe, _build_bm25, settings.index)
        folder = self._index.folder
        self._version = read_json(folder / "terms.json")["terms"] if (folder / "terms.json").exists() else 1
        with user_error(DAMAGED.format(folder)):
            self._bm25 = bm25s.BM25.load(folder, mmap=True, allow_pickle=False, show_progress=False)
        self.identity = {"kind": "bm25", "terms": self._version, "corpus": self._index.corpus_hash}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        stemmer = Stemmer.Stemmer("english")  # one a call, since threads cannot share it
        results = []
        for query in queries:
            ids = self._bm25.get_tokens_ids(terms(clean(query), stemmer, self._version))
            scores = self._bm25.get_scores_from_ids(ids)  # [passages]
            rows = np.flatnonzero(scores > 0)  # a passage that shares no word is not a hit
            results.append(self._index.best(rows, scores[rows], k))
        return results


def _build_bm25(index: Index) -> None:
    stemmer = Stemmer.Stemmer("english", 100_000)  # with a cache of that many words
    vocabulary: dict[str, int] = {}
    documents = []
    for row in tqdm(range(len(index)), "indexing", unit=" passages", delay=2):
        passage = index.passage(row)
        words = terms(f"{passage.title}\n{passage.text}", stemmer)
        documents.append([vocabulary.setdefault(word, len(vocabulary)) for word in words])
    if not vocabulary:
        raise UserError("the corpus has no word to search by; check data.corpus and data.columns")
    bm25 = bm25s.BM25()
    bm25.index((documents, vocabulary), create_empty_token=False, show_progress=len(index) > 100_000)
    bm25.save(index.folder, show_progress=False)
    write_json(index.folder / "terms.json", {"terms": TERMS_VERSION})


class Reranked:
    """Another retriever's best `rerank_depth` hits (or `k`, if that is more), in a cross-encoder's order."""

    def __init__(self, first: Retriever, settings: Retrieval) -> None:
        from nanocapo.search.dense import Reranker  # slow to import

        reranker = Reranker(str(settings.reranker), settings.max_tokens)
        self._first, self._depth = first, settings.rerank_depth
        self._scores = functools.lru_cache(1024)(reranker.scores)  # an agent often asks again
        self.identity = first.identity | {"reranker": [reranker.weights, self._depth, reranker.max_tokens]}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        results = []
        for query, hits in zip(queries, self._first.search(queries, max(k, self._depth))):
            scored = [replace(hit, score=score) for hit, score in zip(hits, self._scores(query, tuple(hits)))]
            results.append(sorted(scored, key=lambda hit: -hit.score)[:k])
        return results


class ByTitle:
    """Another retriever, but a page that the query names as [[Title]] comes first if it is within `depth`."""

    def __init__(self, first: Retriever, depth: int, mention_weight: float) -> None:
        self._first, self._depth, self._mention_weight = first, depth, mention_weight
        self.identity = first.identity | {"title_depth": depth}
        if mention_weight != 1:
            self.identity["mention_weight"] = mention_weight

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        naming = [query for query in queries if LINK.search(query)]
        others = [query for query in queries if not LINK.search(query)]
        results = dict(zip(others, self._first.search(others, k)))
        without_brackets = [LINK.sub(r" \1 ", query).strip() for query in naming]
        for query, hits in zip(naming, self._first.search(without_brackets, max(k, self._depth))):
            results[query] = named_first(query, hits, self._mention_weight)[:k]
        return [results[query] for query in queries]


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--corpus", action="append", help="a file or folder; may be repeated")
    shared.add_argument("--column", action="append", default=[], metavar="OURS=THEIRS", help="as text=body")
    shared.add_argument("--chunk-words", type=int, default=Data().chunk_words, help="for a folder of text")
    shared.add_argument("--k", type=int, default=5, help="hits a query (default: 5)")
    for name, field in Retrieval.model_fields.items():
        meaning = f"retriever.{name} of a config (default: {field.default})"
        parse = json.loads if name == "extra_body" else str
        shared.add_argument(f"--{name.replace('_', '-')}", type=parse, help=meaning)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    search = commands.add_parser("search", parents=[shared], help="print each query's hits")
    search.add_argument("queries", nargs="*", metavar="QUERY", help="default: the lines of stdin")
    commands.add_parser("index", parents=[shared], help="build the index and print its identity")
    server = commands.add_parser("serve", parents=[shared], help="answer POST /retrieve")
    server.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    server.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    args = parser.parse_args()

    if args.k < 1:
        raise UserError(f"--k {args.k} asks for no hits; give 1 or more")
    if not (args.corpus or args.url):
        raise UserError("there is nothing to search; give --corpus, or --url for a server")
    if not all("=" in pair for pair in args.column):
        raise UserError("--column needs two names; write it as OURS=THEIRS, such as text=body")
    given = {name: value for name in Retrieval.model_fields if (value := getattr(args, name)) is not None}
    given.setdefault("kind", "remote" if args.url else "dense" if args.encoder or args.factory else "bm25")
    columns = dict(pair.split("=", 1) for pair in args.column)
    try:
        data = Data(corpus=args.corpus, columns=columns, chunk_words=args.chunk_words)
        settings = Retrieval.model_validate(given, strict=False)  # flags arrive as text
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None

    if args.command == "index":
        print(json.dumps(open_retriever(settings, data).identity))
    elif args.command == "serve":
        with listen(args.host, args.port) as listener:
            serve(open_retriever(settings, data).search, args.k, listener)
    else:
        retriever = open_retriever(settings, data)
        lines = (line.decode(errors="replace").strip() for line in sys.stdin.buffer)
        for query in args.queries or lines:
            [hits] = retriever.search([query], args.k)
            print(json.dumps([asdict(hit) for hit in hits]), flush=True)


if __name__ == "__main__":
    run_command(main)
