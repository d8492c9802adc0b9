"""BM25, dense (faiss) and remote search behind one interface."""

import re
import unicodedata
from pathlib import Path
from typing import Any, Protocol

import bm25s
import numpy as np
import Stemmer
from tqdm import tqdm

from support.config import Data, Retrieval
from support.errors import UserError
from support.index import Passages, open_index
from support.records import Passage

MAX_QUERY_CHARS = 2000  # a longer query is cut
_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)


class Retriever(Protocol):
    identity: dict[str, Any]  # JSON that differs when results may; it holds no path and no credential

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        """Up to `k` passages a query, best first. Blocks, and raises ServiceError on failure."""


def open_retriever(settings: Retrieval, data: Data) -> Retriever:
    """Build or load the index of `data.corpus`, or check that the remote server answers."""
    return BM25(settings, data)


class BM25:
    """Lucene's BM25 over title and text, with English stemming and stop words."""

    def __init__(self, settings: Retrieval, data: Data) -> None:
        index = open_index(data, {"kind": "bm25"}, _build_bm25, settings.index)
        self.identity = {"kind": "bm25", "corpus": index.corpus_hash}
        self._passages = index.passages
        self._bm25 = bm25s.BM25.load(index.folder, mmap=True, allow_pickle=False, show_progress=False)

    def search(self, queries: list[str], k: int) -> list[list[Passage]]:
        stemmer = Stemmer.Stemmer("english")  # one a call, since threads cannot share it
        results = []
        for query in queries:
            terms = self._bm25.get_tokens_ids(_terms(_clean(query), stemmer))
            scores = self._bm25.get_scores_from_ids(terms)  # [passages]
            rows = np.flatnonzero(scores > 0)  # a passage that shares no word is not a hit
            results.append(_best(self._passages, rows, scores[rows], k))
        return results


def _build_bm25(passages: Passages, folder: Path) -> None:
    stemmer = Stemmer.Stemmer("english", 100_000)  # with a cache of that many words
    vocabulary: dict[str, int] = {}
    documents = []
    for passage in tqdm(passages, "indexing", unit=" passages", delay=2):
        terms = _terms(f"{passage.title}\n{passage.text}", stemmer)
        documents.append([vocabulary.setdefault(term, len(vocabulary)) for term in terms])
    if not vocabulary:
        raise UserError("the corpus has no word to search by; check data.corpus and data.columns")
    bm25 = bm25s.BM25()
    bm25.index((documents, vocabulary), create_empty_token=False, show_progress=len(passages) > 100_000)
    bm25.save(folder, show_progress=False)


def _terms(text: str, stemmer: Any) -> list[str]:
    words = re.findall(r"\w\w+|\d", unicodedata.normalize("NFKC", text).casefold())
    return stemmer.stemWords([word for word in words if word not in _STOP_WORDS])


def _clean(query: str) -> str:
    """A model can write anything. Bound it, and replace lone surrogates, which tokenizers refuse."""
    return query[:MAX_QUERY_CHARS].encode(errors="replace").decode()


def _best(passages: Passages, rows: np.ndarray, scores: np.ndarray, k: int) -> list[Passage]:
    """The `k` rows with the highest scores. A tie goes to the earlier row."""
    if k < 1:
        return []
    if len(rows) > k:
        contenders = scores >= np.partition(scores, -k)[-k]
        rows, scores = rows[contenders], scores[contenders]
    return [passages.get(rows[i], float(scores[i])) for i in np.lexsort((rows, -scores))[:k]]
