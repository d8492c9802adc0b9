"""BM25, dense (faiss) and remote search behind one interface, each with or without a reranker.

    python retriever.py search --corpus C "a query"    # or queries on stdin; one JSON list a line
    python retriever.py index --corpus C --kind dense  # build ahead of a run
    python retriever.py serve --corpus C --port 8000   # Search-R1's POST /retrieve

With --title-depth 100, a query that holds [[a page's title]] finds that page first.
For another kind of search, write a class with `search` and `identity` and name it in `open_retriever`.
"""

import argparse
import functools
import json
import sys
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

import bm25s
import numpy as np
import Stemmer
from pydantic import ValidationError
from tqdm import tqdm

from nanocapo.config import Data, Retrieval
from nanocapo.endpoint import listen
from nanocapo.errors import ServiceError, UserError, run_command
from nanocapo.records import Passage
from nanocapo.search.index import Passages, last_line, open_index, reading
from nanocapo.search.remote import public_url, retrieve, serve
from nanocapo.search.terms import favour_mentions, first_terms, has_link, named_first, terms, without_brackets
from nanocapo.storage import digest, well_formed, write_json

MAX_QUERY_CHARS = 2000  # a longer query is cut
_TERMS_FILE = "terms.json"  # an index of the first release has none


class Retriever(Protocol):
    identity: dict[str, Any]  # JSON that differs when results may; it holds no path and no credential

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        """Up to `k` (1 or more) passages a query, best first. Blocks, and raises ServiceError on failure."""


def open_retriever(settings: Retrieval, data: Data) -> Retriever:
    """Build or load the index of `data.corpus`, or check that the remote server answers."""
    is_bm25 = settings.kind == "bm25" and not settings.reranker  # other scores have no natural zero
    if settings.mention_weight != 1 and not (settings.title_depth and is_bm25):
        raise UserError("retriever.mention_weight needs title_depth, and bm25 with no reranker; set it to 1")
    if settings.title_depth:
        plain = settings.model_copy(update={"title_depth": None, "mention_weight": 1.0})
        return _ByTitle(open_retriever(plain, data), settings.title_depth, settings.mention_weight)
    if settings.reranker:
        return Reranked(open_retriever(settings.model_copy(update={"reranker": None}), data), settings)
    if settings.kind == "remote":
        return Remote(settings)
    if settings.url:
        raise UserError(f"a {settings.kind} retriever takes no url; set retriever.kind=remote or remove it")
    return Dense(settings, data) if settings.kind == "dense" else BM25(settings, data)


class BM25:
    """Lucene's BM25 over title and text, with English stemming and stop words."""

    def __init__(self, settings: Retrieval, data: Data) -> None:
        # An older index in the cache is built again. One in the user's own folder keeps its way to cut text.
        recipe = {"kind": "bm25"} if settings.index else {"kind": "bm25", "terms": 2}
        index = open_index(data, recipe, _build_bm25, settings.index)
        self._terms = terms if (index.folder / _TERMS_FILE).exists() else first_terms
        self.identity = {"kind": "bm25", "corpus": index.corpus_hash}
        self._passages = index.passages
        with reading(index.folder):
            self._bm25 = bm25s.BM25.load(index.folder, mmap=True, allow_pickle=False, show_progress=False)

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        stemmer = Stemmer.Stemmer("english")  # one a call, since threads cannot share it
        results = []
        for query in queries:
            ids = self._bm25.get_tokens_ids(self._terms(_clean(query), stemmer))
            scores = self._bm25.get_scores_from_ids(ids)  # [passages]
            rows = np.flatnonzero(scores > 0)  # a passage that shares no word is not a hit
            results.append(_best(self._passages, rows, scores[rows], k))
        return results


def _build_bm25(passages: Passages, folder: Path) -> None:
    stemmer = Stemmer.Stemmer("english", 100_000)  # with a cache of that many words
    vocabulary: dict[str, int] = {}
    documents = []
    for passage in tqdm(passages, "indexing", unit=" passages", delay=2):
        words = terms(f"{passage.title}\n{passage.text}", stemmer)
        documents.append([vocabulary.setdefault(word, len(vocabulary)) for word in words])
    if not vocabulary:
        raise UserError("the corpus has no word to search by; check data.corpus and data.columns")
    bm25 = bm25s.BM25()
    bm25.index((documents, vocabulary), create_empty_token=False, show_progress=len(passages) > 100_000)
    bm25.save(folder, show_progress=False)
    write_json(folder / _TERMS_FILE, {"terms": 2})


class Dense:
    """Cosine similarity between an encoder's vectors, searched by faiss."""

    def __init__(self, settings: Retrieval, data: Data) -> None:
        from nanocapo.search import dense as encoder
        from nanocapo.search import vectors

        self._encoder = encoder.Encoder(settings)
        self._lock = threading.Lock()  # neither a tokenizer nor a GPU index is safe across threads
        recipe = {"kind": "dense", **self._encoder.passage_recipe, "factory": settings.factory}

        def build(passages: Passages, folder: Path) -> None:
            vectors.build(passages, self._encoder, settings.factory, folder / "vectors.faiss")

        file = Path(settings.index or "").expanduser()
        if file.is_file():  # ready-made, with a vector for each row of the corpus
            index = open_index(data, {"kind": "passages"}, lambda passages, folder: None)
            self._vectors = vectors.load(file)
            vectors.check(self._vectors, index.passages, self._encoder, file)
            recipe["factory"] = f"ready-made, {file.stat().st_size} bytes"
        elif file.suffix in (".index", ".faiss") and not file.exists():
            raise UserError(f"{file} does not exist; name a faiss file, or a folder to build an index in")
        else:
            index = open_index(data, recipe, build, settings.index)
            self._vectors = vectors.load(index.folder / "vectors.faiss")
        self._passages = index.passages
        self.identity = {**recipe, **self._encoder.query_recipe, "corpus": index.corpus_hash}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        if not queries:
            return []
        depth = min(k + 16, len(self._passages))  # a few spare, so that `_best` settles ties at the cut
        try:
            with self._lock:
                scores, rows = self._vectors.search(self._encoder.queries(map(_clean, queries)), depth)
        except RuntimeError as error:  # such as a GPU out of memory
            raise ServiceError(f"dense search failed: {last_line(error)}") from None
        found = rows >= 0  # [queries, depth]; faiss pads with -1
        return [
            _best(self._passages, rows[i, found[i]], scores[i, found[i]], k) if query.strip() else []
            for i, query in enumerate(queries)
        ]


class Remote:
    """A server that speaks Search-R1's protocol: theirs, or `retriever.py serve`."""

    def __init__(self, settings: Retrieval) -> None:
        self._settings = settings
        url = public_url(settings.url)
        # The protocol cannot say what a server holds, so what it finds stands in for that.
        probe = self.search(["first city", "who was born in the year"], 3)
        found = [[(passage.title, passage.text) for passage in hits] for hits in probe]
        self.identity = {"kind": "remote", "url": url, "probe": digest(found)}

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        return retrieve(self._settings, [_clean(query) for query in queries], k)


class Reranked:
    """Another retriever's best `rerank_depth` hits (or `k`, if that is more), in a cross-encoder's order."""

    def __init__(self, first: Retriever, settings: Retrieval) -> None:
        from nanocapo.search.reranker import Reranker

        reranker = Reranker(str(settings.reranker), settings.max_tokens)
        self.first = first
        self._depth = settings.rerank_depth
        self.identity = first.identity | {
            "reranker": [reranker.fingerprint, settings.rerank_depth, settings.max_tokens]
        }
        self._scores = functools.lru_cache(1024)(reranker.scores)  # an agent often asks again

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        results = []
        for query, hits in zip(queries, self.first.search(queries, max(k, self._depth))):
            scores = self._scores(_clean(query), tuple(hits))
            ranked = sorted(zip(hits, scores), key=lambda pair: -pair[1])
            results.append([replace(hit, score=score) for hit, score in ranked[:k]])
        return results


class _ByTitle:
    """Another retriever, but a page that the query names as [[Title]] comes first if it is within `depth`."""

    def __init__(self, first: Retriever, depth: int, mention_weight: float) -> None:
        self._first = first
        self._depth = depth
        self._mention_weight = mention_weight
        self.identity = first.identity | {"title_depth": depth}
        if mention_weight != 1:
            self.identity["mention_weight"] = mention_weight

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        naming = [query for query in queries if has_link(query)]
        others = [query for query in queries if not has_link(query)]
        results = dict(zip(others, self._first.search(others, k)))
        deep_results = self._first.search([without_brackets(query) for query in naming], max(k, self._depth))
        for query, hits in zip(naming, deep_results):
            if self._mention_weight != 1:
                hits = favour_mentions(query, hits, self._mention_weight)
            results[query] = named_first(query, hits)[:k]
        return [results[query] for query in queries]


def _clean(query: str) -> str:
    """A model can write anything."""
    return well_formed(query[:MAX_QUERY_CHARS])


def _best(passages: Passages, rows: np.ndarray, scores: np.ndarray, k: int) -> list[Passage]:
    """The `k` rows with the highest scores. A tie goes to the earlier row."""
    if len(rows) > k:
        contenders = scores >= np.partition(scores, -k)[-k]
        rows = rows[contenders]
        scores = scores[contenders]
    return [passages.get(rows[i], float(scores[i])) for i in np.lexsort((rows, -scores))[:k]]


def main() -> None:
    args = _parser().parse_args()
    settings, data = _settings(args)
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


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--corpus", action="append", help="a file or folder; may be repeated")
    shared.add_argument("--column", action="append", default=[], metavar="OURS=THEIRS", help="as text=body")
    shared.add_argument("--chunk-words", type=int, default=Data().chunk_words, help="for a folder of text")
    shared.add_argument("--k", type=int, default=5, help="hits a query (default: 5)")
    shared.add_argument(
        "--extra-body", type=json.loads, metavar="JSON", help="retriever.extra_body of a config"
    )
    for name, field in Retrieval.model_fields.items():
        if name == "extra_body":
            continue
        default = "" if field.default is None else f" (default: {field.default})"
        shared.add_argument(f"--{name.replace('_', '-')}", help=f"retriever.{name} of a config{default}")

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    search = commands.add_parser("search", parents=[shared], help="print each query's hits")
    search.add_argument("queries", nargs="*", metavar="QUERY", help="default: the lines of stdin")
    commands.add_parser("index", parents=[shared], help="build the index and print its identity")
    server = commands.add_parser("serve", parents=[shared], help="answer POST /retrieve")
    server.add_argument("--host", default="127.0.0.1", help="default: this machine only")
    server.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    return parser


def _settings(args: argparse.Namespace) -> tuple[Retrieval, Data]:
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
        return Retrieval.model_validate(given, strict=False), data  # flags arrive as text
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None


if __name__ == "__main__":
    run_command(main)
